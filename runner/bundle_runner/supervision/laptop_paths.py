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
from bundle_runner.formats.manifest import VENV_ALIAS
from bundle_runner.mlflow_paths import DATABASE, move_artifacts
from bundle_runner.relocation import relocate
from bundle_runner.run import Run


def relocated_text(text: str, run: Run, venv: Path | None = None) -> str:
    """Relocates the paths in source code or a shell line, where we cannot quote them."""
    changed = relocate(text, run.relocations | ({VENV_ALIAS: str(venv)} if venv else {}))
    if changed != text and not re.fullmatch(r"[\w@%+=,./-]+", str(run.work)):
        message = f"the job's folder {run.work} has characters that would need quotes in your code"
        raise HostError(
            message,
            "replace the project's absolute path with a relative one, or set another `root`",
        )
    return changed


def adopt_mlflow_file(run: Run, place: str, inherited_from: Path | None) -> None:
    """MLflow would put new artifacts into the laptop's folder, or into the earlier job's."""
    root = os.path.normpath(run.work / run.manifest.project)
    earlier = str(inherited_from).removesuffix(f"/{os.path.relpath(run.work / place, root)}")
    paths = {earlier if inherited_from else run.spec.laptop_root or root: root}
    move_artifacts(run.work / place, place.endswith(DATABASE), lambda path: relocate(path, paths))


def dotenv_files(run: Run) -> Iterator[tuple[str, bytes]]:
    """Yields each `.env` file's place and content. Its lines refer to the job's variables."""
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
    """For `--data ~/x`, makes a home folder of links to the real one's entries and to the data."""
    data, ours = _data_in_home(run), run.home / rundir.HOME
    if not data:
        yield
        return
    _link_folder(ours, Path.home(), data)
    try:
        yield
    finally:
        _move_to_real_folder(ours, Path.home(), data)


def _data_in_home(run: Run) -> dict[Path, Path]:
    inside = (each for each in run.manifest.data if each.path.startswith("~/"))
    return {Path(each.path[2:]): run.work / each.place for each in inside}


def _link_folder(ours: Path, real: Path, data: Mapping[Path, Path]) -> None:
    ours.mkdir(exist_ok=True)
    targets = {entry.name: entry for entry in real.iterdir()} if real.is_dir() else {}
    targets |= {path.name: place for path, place in data.items() if len(path.parts) == 1}
    for name in {path.parts[0] for path in data if len(path.parts) > 1}:
        _link_folder(ours / name, real / name, _data_below(name, data))
    for name, target in targets.items():
        with suppress(FileExistsError):
            (ours / name).symlink_to(target)


def _move_to_real_folder(ours: Path, real: Path, data: Mapping[Path, Path]) -> None:
    """Moves what the job has written among the links to where it meant to write it."""
    for entry in list(ours.iterdir()):
        target, below = real / entry.name, _data_below(entry.name, data)
        if entry.is_symlink() and entry.readlink() in (target, *data.values()):
            continue
        if entry.is_dir() and not entry.is_symlink() and (below or target.is_dir()):
            _move_to_real_folder(entry, target, below)
        else:
            real.mkdir(parents=True, exist_ok=True)
            shutil.move(entry, target)


def _data_below(name: str, data: Mapping[Path, Path]) -> dict[Path, Path]:
    inside = (path for path in data if path.parts[0] == name and path.parts[1:])
    return {path.relative_to(name): data[path] for path in inside}
