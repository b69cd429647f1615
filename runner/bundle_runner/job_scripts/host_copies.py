"""The host's own copies of the project, which the job's copy takes the place of."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from bundle_runner.run import Run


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


def _copies(run: Run) -> dict[Path, str]:
    script = run.manifest.script
    copies = script.host_copies if script else {}
    return {Path(on_host(path)): place for path, place in copies.items()}


def _in_copies(run: Run, place: str) -> Iterator[Path]:
    for copy, top in _copies(run).items():
        if (run.work / place).is_relative_to(run.work / top):
            yield copy / (run.work / place).relative_to(run.work / top)
