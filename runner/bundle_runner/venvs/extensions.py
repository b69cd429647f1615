"""Builds the project's compiled modules in its venv, once for each version of their sources."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bundle_runner.errors import NO_SPACE, HostError, is_full_disk_text, quoted
from bundle_runner.formats import records
from bundle_runner.formats.manifest import DESCRIPTIONS, SOURCES, Extension
from bundle_runner.lazy import regex
from bundle_runner.run import Run
from bundle_runner.supervision.node import activated_environment
from bundle_runner.system.lease import lease
from bundle_runner.system.shared_files import is_listed

_WHEEL = "built.whl"
_LIBRARY = regex(r".*\.(so(\.\d+)*|dylib)")
# The venv holds what the build requires, so the back end is called as it is (PEP 517).
_BUILD = """
import functools, importlib, sys
backend, output, *folders = sys.argv[1:]
sys.path[:1] = folders
module, _, inner = backend.partition(":")
functools.reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module)
).build_wheel(output)
"""
_SETTINGS = {
    "PYTHONPATH": "",
    "SETUPTOOLS_SCM_PRETEND_VERSION": "0",  # There is no git here, and only libraries are kept.
    "MATURIN_NO_INSTALL_RUST": "1",
}


def built_wheels(run: Run, venv: Path, say: Callable[[str], None]) -> dict[Extension, Path]:
    return {each: _wheel_of(run, each, venv, say) for each in run.manifest.extensions}


def compiled_files(wheels: dict[Extension, Path]) -> Iterator[tuple[str, bytes]]:
    """Each with its place in the working folder."""
    for extension, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            for name in filter(_LIBRARY.fullmatch, archive.namelist()):
                yield posixpath.normpath(f"{extension.import_root}/{name}"), archive.read(name)


def _wheel_of(run: Run, extension: Extension, venv: Path, say: Callable[[str], None]) -> Path:
    """Beside the bundles' code, so that retention takes it too."""
    key = [str(venv), run.manifest.environment_id, extension, run.manifest.inputs_of(extension)]
    folder = Path(run.spec.root, "code", records.identify(key))
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    if not is_listed(folder / _WHEEL):
        with lease(folder / "LEASE", lambda: say("waiting for another job to compile")):
            if not is_listed(folder / _WHEEL):
                say(f"compiling {', '.join(extension.modules) or extension.folder}")
                records.publish(folder / _WHEEL, _build(run, extension, venv))
    return folder / _WHEEL


def _build(run: Run, extension: Extension, venv: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        tree, output = Path(scratch, "tree"), Path(scratch, "wheel")
        output.mkdir()
        # No other file is copied, since a change to it would not cause a new build.
        inputs, also_copied = set(extension.inputs), re.compile(rf".*\.py|(.*/)?{DESCRIPTIONS}")
        for source in run.manifest.sources:
            if source.place in inputs or also_copied.fullmatch(source.place):
                (tree / source.place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run.code / SOURCES / source.path, tree / source.place)
        arguments = [extension.backend, str(output), *extension.backend_path]
        reply = subprocess.run(
            [str(venv / "bin/python"), "-c", _BUILD, *arguments],
            cwd=tree / extension.folder,
            env=activated_environment(run, venv) | _SETTINGS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        wheel = next(output.glob("*.whl"), None)
        if reply.returncode or wheel is None:
            raise _failure(extension, reply.stdout.decode(errors="replace"))
        with zipfile.ZipFile(wheel) as archive:
            built = {n.partition(".")[0] for n in archive.namelist() if _LIBRARY.fullmatch(n)}
        for module in extension.modules:
            if built.isdisjoint(module.replace(".", "/") + end for end in ("", "/__init__")):
                message = f"the build on {os.uname().nodename} did not make {module}"
                raise HostError(message, "check that `pip wheel .` puts it into the wheel")
        return wheel.read_bytes()


def _failure(extension: Extension, output: str) -> HostError:
    # The back end's own traceback would hide what the compiler said.
    lines = [line for line in output.splitlines() if line.strip()]
    start = next((i for i, line in enumerate(lines) if line.startswith("Traceback (most")), None)
    said = "\n".join(lines if start is None else [*lines[:start], lines[-1]])
    what = ", ".join(extension.modules) or extension.folder
    message = f"{what} could not be compiled on {os.uname().nodename}{quoted(said, 15)}"
    hint = "load a compiler with --module, or add a file that the build reads with --include"
    return HostError(message, NO_SPACE if is_full_disk_text(output) else hint)
