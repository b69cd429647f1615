"""Writes a task's results although its disk or quota has filled.

A task sets a few small files aside when it starts. A small result then overwrites one of them,
which needs no new space. A large one goes to another disk, and a link takes a reserve's place.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from bundle_runner.errors import is_disk_full
from bundle_runner.formats import records, rundir
from bundle_runner.formats.journal import Journal
from bundle_runner.run import Run
from bundle_runner.system.shared_files import names_in

_RESERVES = 4  # For the result, its view, the verdict and the outcome.
_RESERVE_BYTES = 16 << 10
_SCRATCH_VARIABLES = ("SCRATCH", "WORK")

Writer = Callable[[IO[bytes]], object]


def reserve_space(run: Run) -> None:
    for number in range(_RESERVES * (4 if run.spec.per else 1)):
        # Random, because a file system may compress zeros to nothing.
        (run.task / f"{rundir.RESERVE}{number}").write_bytes(os.urandom(_RESERVE_BYTES))


def release_space(run: Run) -> None:
    for reserve in _claimed_reserves(run):
        reserve.unlink()


def publish(run: Run, path: Path, record: object) -> None:
    write_somewhere(run, path, lambda file: file.write(records.encode(record)))


def write_somewhere(run: Run, path: Path, write: Writer) -> None:
    """Afterwards `path` leads to the whole file. `write` may be called more than once."""
    try:
        _write_whole(path, write)
    except OSError as error:
        if not is_disk_full(error):
            raise
        if not (_overwrite_reserve(run, path, write) or _move_to_spare(run, path, write)):
            raise _with_local_copy(run, path, write, error) from None


def journal_of(run: Run) -> Journal:
    def make_room(path: Path) -> bool:
        def copy(file: IO[bytes]) -> None:
            with suppress(FileNotFoundError), open(path, "rb") as original:
                shutil.copyfileobj(original, file)

        return (not path.is_symlink() and _move_to_spare(run, path, copy)) or _free_reserve(run)

    return Journal(run.task, run.spec.round, make_room)


def _move_to_spare(run: Run, path: Path, write: Writer) -> bool:
    """Writes the file on another disk that the login node sees, and makes `path` a link to it."""
    for folder in _spare_folders(run):
        spare = folder / run.spec.id / path.relative_to(run.folder)
        link = path.with_name(f".{os.urandom(6).hex()}.partial")
        with suppress(OSError):
            _write_private(spare, write)
            _free_reserve(run)
            link.symlink_to(spare)
            link.replace(path)
            return True
    return False


def _free_reserve(run: Run) -> bool:
    reserve = next(_claimed_reserves(run), None)
    if reserve:
        reserve.unlink()
    return reserve is not None


def _write_whole(path: Path, write: Writer) -> None:
    with records.replacing(path) as file:
        write(file)


def _write_private(path: Path, write: Writer) -> None:
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    _write_whole(path, write)


def _overwrite_reserve(run: Run, path: Path, write: Writer) -> bool:
    reserve = next(_claimed_reserves(run), None)
    if reserve is None:
        return False
    try:
        with open(reserve, "r+b") as file:
            write(file)
            file.truncate()
        reserve.replace(path)
    except OSError:
        with suppress(OSError):
            os.truncate(reserve, _RESERVE_BYTES)
            reserve.replace(run.task / f"{rundir.RESERVE}{os.urandom(4).hex()}")
        return False
    return True


def _claimed_reserves(run: Run) -> Iterator[Path]:
    """Renaming one keeps the task's other processes from it."""
    for name in names_in(run.task):
        if name.startswith(rundir.RESERVE):
            with suppress(OSError):
                yield (run.task / name).replace(run.task / f".{os.urandom(6).hex()}.partial")


def _spare_folders(run: Run) -> Iterator[Path]:
    yield Path(run.spec.root, rundir.SPARE)
    for folder in filter(os.path.isdir, (os.environ.get(name, "") for name in _SCRATCH_VARIABLES)):
        yield Path(folder, f"bundle-{rundir.SPARE}").absolute()
    yield Path(os.path.expanduser("~/.bundle"), rundir.SPARE)


def _with_local_copy(run: Run, path: Path, write: Writer, error: OSError) -> OSError:
    """The last place is the node's own disk, from which only the user can fetch it."""
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix=f"bundle-{run.spec.id}-"))
        try:
            _write_whole(folder / path.name, write)
        except OSError:
            shutil.rmtree(folder)
            raise
        where = f"{os.uname().nodename}:{folder / path.name}"
        return OSError(error.errno, f"{error.strerror}; it is kept as {where} instead")
    return error
