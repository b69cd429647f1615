"""Gives the laptop's absolute paths, `.env` files and `~` their meaning in the job."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.relocation import relocate
from bundle_runner.run import Run


def relocated_text(text: str, run: Run) -> str:
    """Of source code or a shell line, where a path stands with no quotes of ours."""
    changed = relocate(text, run.relocations)
    if changed != text and not re.fullmatch(r"[\w@%+=,./-]+", str(run.work)):
        message = f"{run.work} cannot stand in code for the project's path, for its characters"
        raise HostError(message, "write that path relative to the project, or set another `root`")
    return changed


def dotenv_files(run: Run) -> Iterator[tuple[str, bytes]]:
    """Each place with its content. It holds no value: each line refers to a variable."""
    places = [each.dotenv for each in run.manifest.variables if each.dotenv]
    stored = [
        match for name in run.spec.env if (match := re.fullmatch(rundir.DOTENV_VARIABLE, name))
    ]
    for number, place in enumerate(places):
        own = (match for match in stored if int(match[1]) == number)
        lines = [f'{"export " if m[2] else ""}{m[3]}="${{{m[0]}}}"' for m in own]
        lines += (f'{name}="${{{name}}}"' for name in run.spec.secrets)
        yield place, "".join(f"{line}\n" for line in lines).encode()


def home_variable(run: Run) -> dict[str, str]:
    return {"HOME": str(run.home / rundir.HOME)} if _data_in_home(run) else {}


@contextmanager
def home_with_data(run: Run) -> Iterator[None]:
    """For `--data ~/x`: a home folder of links to the real one's entries, and to the data."""
    data, ours = _data_in_home(run), run.home / rundir.HOME
    if data:
        _link_folder(ours, Path.home(), data)
    try:
        yield
    finally:
        for made in ours.iterdir() if data else ():
            is_new = not (made.is_symlink() or any(p.parts[0] == made.name for p in data))
            if is_new and not os.path.lexists(Path.home() / made.name):
                shutil.move(made, Path.home() / made.name)


def _data_in_home(run: Run) -> dict[Path, Path]:
    inside = (each for each in run.manifest.data if each.path.startswith("~/"))
    return {Path(each.path[2:]): run.work / each.place for each in inside}


def _link_folder(ours: Path, real: Path, data: Mapping[Path, Path]) -> None:
    ours.mkdir(exist_ok=True)
    targets = {entry.name: entry for entry in real.iterdir()} if real.is_dir() else {}
    targets |= {path.name: place for path, place in data.items() if len(path.parts) == 1}
    for name in {path.parts[0] for path in data if len(path.parts) > 1}:
        below = {Path(*p.parts[1:]): place for p, place in data.items() if p.parts[0] == name}
        _link_folder(ours / name, real / name, below)
    for name, target in targets.items():
        with suppress(FileExistsError):
            (ours / name).symlink_to(target)
