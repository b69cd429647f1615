"""Absolute paths into earlier runs, in the files that a job gets from them.

In a small text they are changed to the job's own. Elsewhere they are only searched for.
"""

from __future__ import annotations

import os
import re
import stat
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats import rundir
from bundle_runner.relocation import PathSet, relocate
from bundle_runner.run import Run
from bundle_runner.supervision.reused_files import EarlierRun, Inheritance, is_small, walk

# Files that start like this may be compressed, so a search would miss a path in them.
_COMPRESSED = (
    *(b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x5d\0\0", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"),
    *(b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"),  # zlib, which joblib uses.
    *(b"PAR1", b"ARROW1", b"\x89HDF", b"MATLAB"),
)
_ENCODINGS = ("utf-8", "utf-32-le")  # The second is that of NumPy's strings.
_PIECE_BYTES = 1 << 22
# No text has these bytes. A binary file is not changed, since it may store a path's length.
_BINARY = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")


def relocate_in_file(file: Path, paths: Mapping[str, str], kept: PathSet | None = None) -> bool:
    """Says whether it has changed the file, which keeps its time, since code may go by that."""
    data = file.read_bytes() if is_small(file) else b""
    with suppress(UnicodeDecodeError):
        text = "" if _BINARY.search(data) else data.decode()
        if (new := relocate(text, paths, kept)) != text:
            status = file.stat()
            file.chmod(status.st_mode | stat.S_IWUSR)
            file.write_bytes(new.encode(errors="surrogateescape"))
            file.chmod(status.st_mode)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
            return True
    return False


class InputPaths:
    """Changes the paths in a job's files from `--inputs-from`."""

    def __init__(self, run: Run, laid_out: Inheritance) -> None:
        self._run, self._laid_out = run, laid_out
        self._tops = {source: os.fsencode(source.top) for source in laid_out.inputs}
        self._paths: dict[EarlierRun, tuple[dict[str, str], PathSet]] = {}

    def relocate_in(self, place: str) -> bool:
        """Says whether it has changed that file."""
        source, copy = self._laid_out.sources[place], self._run.work / place
        if not (is_small(copy) and self._tops[source] in copy.read_bytes()):
            return False
        if source not in self._paths:
            self._paths[source] = self._paths_of(source)
        return relocate_in_file(copy, *self._paths[source])

    def _paths_of(self, source: EarlierRun) -> tuple[dict[str, str], PathSet]:
        """Its folder with the job's, and those of its files that the job has not got from it."""
        run, theirs = self._run, (source.home / rundir.WORK).resolve()
        own = run.cwd / source.folder if source.folder else run.work / run.manifest.project
        if not source.folder:
            theirs = Path(os.path.normpath(theirs / self._laid_out.inputs[source].project))
        files = (path for path in walk(theirs) if path.is_symlink() or not path.is_dir())
        places = {str(f): os.path.relpath(own / f.relative_to(theirs), run.work) for f in files}
        kept = (path for path, at in places.items() if self._laid_out.sources.get(at) != source)
        return {str(theirs): os.path.normpath(own)}, PathSet(kept)


def reachable_runs(run: Run, laid_out: Inheritance) -> set[str]:
    """The folders of the earlier runs that this job could reach. A resumed one always counts."""
    given: dict[EarlierRun, list[Path]] = {source: [] for source in laid_out.inputs}
    for place, source in laid_out.sources.items():
        given[source].append(run.work / place)
    found: set[str] = set()
    for source, files in given.items():
        home = str(source.top)
        if source.checkpoint:
            found.add(home)
            files += walk(run.home / rundir.CHECKPOINT)
            files += _beside_work(run, source)
        homes = {home, *laid_out.inputs[source].reachable} - found
        found |= _named_in(files, homes) if run.spec.is_guarded else homes
    return found


def _beside_work(run: Run, source: EarlierRun) -> Iterator[Path]:
    """The job's copies of what a resumed point had written into its own folder."""
    for name in rundir.outputs_of_point(os.listdir(source.home)) if source.is_point else ():
        copy = (run.home if run.spec.homes else run.cwd) / name
        yield from (copy, *walk(copy))


def _named_in(files: Iterable[Path], homes: set[str]) -> set[str]:
    unseen = {home: [_own_name(home).encode(each) for each in _ENCODINGS] for home in homes}
    for file in files:
        if not unseen:
            break
        if not file.is_symlink() and file.is_file() and _is_compressed(file):
            return homes
        for piece in _pieces_of(file):
            unseen = {h: names for h, names in unseen.items() if not any(n in piece for n in names)}
    return homes - unseen.keys()


def _own_name(home: str) -> str:
    """The job's id or the point's name. A pickled `Path` has each part of a path on its own."""
    is_point = os.path.exists(f"{home}/{rundir.POINT}")
    return os.path.basename(home if is_point else home.rpartition(f"/{rundir.TASKS}/")[0] or home)


def _is_compressed(file: Path) -> bool:
    with open(file, "rb") as stream:
        start = stream.read(8)
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            return any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist())
    return start.startswith(_COMPRESSED)


def _pieces_of(file: Path) -> Iterator[bytes]:
    """They overlap by more than the longest name. Of a link, the piece is its target."""
    if file.is_symlink():
        yield os.fsencode(os.readlink(file))
    elif file.is_file():
        with open(file, "rb") as stream:
            piece = b""
            while more := stream.read(_PIECE_BYTES):
                piece = piece[-1024:] + more
                yield piece
