"""Builds a bundle as a file, where one is asked for."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundler.config.project import Project
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents
from bundler.contents.listing import Contents
from bundler.contents.reader import BundleFile
from bundler.contents.writer import GZIP_HEADER, write_bundle


def build_bundle(code: Code, output: Path | None) -> BundleFile:
    """Gathers the contents, and writes their tarball. With no `output`, that is temporary."""
    if code.script and code.script.header:  # A ship reads it itself, under its flags.
        from bundler.config.headers.translation import chosen_directives, translate

        translate(chosen_directives(code.script), code.script)
    if output is None:
        is_for_gpus = code.content.over(code.project.content).gpu_build == "auto"
        return write_bundle(gather_contents(code, ForJob(gpus=tuple if is_for_gpus else None)))
    _refuse_to_replace(output)
    return write_file(gather_contents(code, None), code.project, output)


def write_file(contents: Contents, project: Project | None, output: Path) -> BundleFile:
    """With no project, nothing says who may read the sources, so the file is private."""
    _refuse_to_replace(output)
    return write_bundle(contents, output, _mode_for(contents, project) if project else 0o600)


def _mode_for(contents: Contents, project: Project) -> int:
    """A mode that lets only those read the bundle who can read all its files and their folders."""
    base, mode = project.folder_above(contents.manifest.cwd), 0o666
    files = {payload.original for payload in contents.payloads if payload.original}
    folders = {f for each in {file.parent for file in files} for f in (each, *each.parents)}
    for path in (*files, *(folder for folder in folders if base in folder.parents)):
        with suppress(FileNotFoundError):  # A generated file is not on disk.
            readers = path.stat().st_mode & 0o044
            mode &= 0o600 | readers | readers >> 1
    return mode


def _refuse_to_replace(output: Path) -> None:
    """Only an empty file or a bundle may be replaced, and not a source file named by mistake."""
    if output.is_file() and not output.name.endswith(".bundle.tar.gz"):
        with open(output, "rb") as content:
            if content.read(len(GZIP_HEADER)) not in (b"", GZIP_HEADER):
                raise BundleError(f"{output} exists, and is no bundle", "write to another file")
