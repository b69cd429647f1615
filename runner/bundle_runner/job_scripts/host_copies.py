"""The host's own copies of the project, which the job's copy takes the place of."""

from __future__ import annotations

import difflib
import glob
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from bundle_runner.formats.manifest import SOURCES
from bundle_runner.run import Run
from bundle_runner.venvs.report import CannotRun

_LEAST_LIKENESS = 0.5  # Of two versions of one script, as the share of words that both have.


def on_host(path: str) -> str:
    """Fills in `~` and variables such as `${USER}`, which only the host knows."""
    return os.path.expanduser(os.path.expandvars(path))


def in_job(run: Run, path: Path) -> Path:
    """A path inside one of those copies, as the same path inside the job's."""
    path = Path(os.path.normpath(path))
    for copy, place in _copies(run).items():
        if path.is_relative_to(copy) and not path.is_relative_to(run.folder):
            return run.work / place / path.relative_to(copy)
    return path


def inputs_to_link(run: Run) -> dict[str, str]:
    """By place, what the job names and only the host's copy has, such as a folder of data."""
    script, found = run.manifest.script, {}
    for place in script.absent_inputs if script else ():
        for path in _in_copies(run, place):
            # A last `*` stands for all that is in a folder which is empty on the laptop.
            for each in path.parent.glob("[!.]*") if path.name == "*" else [path]:
                is_code = each.suffix == ".py" or os.path.exists(each / "__init__.py")
                if os.path.exists(each) and not is_code:
                    found[str(PurePosixPath(place).with_name(each.name))] = str(each)
    return found


def folders_to_make(run: Run) -> Iterator[str]:
    """The places that the job writes into, and that are folders in the host's copy."""
    script = run.manifest.script
    for output in map(PurePosixPath, script.absent_outputs if script else ()):
        for place in map(str, (output, *output.parents)):
            if any(path.is_dir() for path in _in_copies(run, place)):
                yield place
                break


def doubts_about_copies(run: Run) -> Iterator[CannotRun]:
    """Before queueing: where the job would differ from what the script does in those copies."""
    script, sources = run.manifest.script, run.manifest.sources
    if not script:
        return
    for path in script.unnamed_copies:
        top = script.host_copies[path]
        ours = {os.path.relpath(s.place, top): run.code / SOURCES / s.path for s in sources}
        if _is_another_project(Path(on_host(path)), ours):
            yield CannotRun(
                f"{path} has a script of the same name as ours, and little else in common",
                f"to run that one, add --exclude '{path}'; for ours, name it by a relative path",
            )
    # An earlier job's files take the place of those that the copy has.
    if not run.has_earlier_files:
        for pattern in script.compared_inputs:
            yield from itertools.islice(_unseen_inputs(run, pattern), 1)


def _unseen_inputs(run: Run, pattern: str) -> Iterator[CannotRun]:
    manifest = run.manifest
    mounts = (os.path.normpath(f"{manifest.cwd}/{name}") for name in run.spec.mounts)
    sent = {source.place for source in manifest.sources}
    linked = tuple(f"{place}/" for place in (*mounts, *run.spec.data, *inputs_to_link(run)))
    excluded = tuple(f"{on_host(each).rstrip('/')}/" for each in manifest.excluded)
    for copy, top in _copies(run).items():
        for file in _files_matching(copy, os.path.relpath(pattern, top)):
            place = os.path.normpath(f"{top}/{os.path.relpath(file, copy)}")
            if place in sent or f"{place}/".startswith(linked) or f"{file}/".startswith(excluded):
                continue
            path = file if file.parent == copy else file.parent
            name = os.path.relpath(f"{top}/{os.path.relpath(path, copy)}", manifest.cwd)
            yield CannotRun(
                f"the job reads {pattern}, and only the cluster's copy has {file}",
                f"use it with --mount {name}={path}, or go without it with --exclude {path}",
            )


def _files_matching(copy: Path, pattern: str) -> Iterator[Path]:
    for match in glob.iglob(os.path.join(glob.escape(str(copy)), pattern)):
        path = Path(os.path.normpath(match))
        below = (each for each in path.rglob("[!.]*") if "__pycache__" not in each.parts)
        yield from filter(Path.is_file, below) if path.is_dir() else [path]


def _is_another_project(folder: Path, ours: Mapping[str, Path]) -> bool:
    """Whether it has other code, and at most one file of ours, which is unlike ours."""
    shared = [
        name for name in ours if name.endswith((".py", ".sh")) and os.path.isfile(folder / name)
    ]
    if len(shared) != 1 or not any(os.path.basename(f) not in ours for f in folder.glob("*.py")):
        return False
    old, new = (file.read_bytes().split() for file in (folder / shared[0], ours[shared[0]]))
    return difflib.SequenceMatcher(None, old, new).quick_ratio() < _LEAST_LIKENESS


def _copies(run: Run) -> dict[Path, str]:
    script = run.manifest.script
    copies = script.host_copies if script else {}
    return {Path(on_host(path)): place for path, place in copies.items()}


def _in_copies(run: Run, place: str) -> Iterator[Path]:
    """A place beside the project is beside each copy too."""
    for copy, top in _copies(run).items():
        yield Path(os.path.normpath(copy / os.path.relpath(place, top)))
