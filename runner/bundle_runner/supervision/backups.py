"""The backup of an ended run, which is kept while later jobs could write into that run's folder.

Those jobs share one backup, and the last of them removes it. If they are killed it stays, and
the next job that uses the folder restores the run from it.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import HostError, is_disk_full
from bundle_runner.formats import records, rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.folder_use import is_marked, locked, mark_of
from bundle_runner.supervision.node import say
from bundle_runner.supervision.workspace import HASH_DIGITS, remove_unchanged_copies
from bundle_runner.system.shared_files import is_listed, names_in, read_if_listed

# In the backup: a hard link to each file. Through it, a file that other runs share is repaired
# for them too, whatever has become of its name.
_ORIGINALS = ".originals"
_MESSAGES = ".undone"  # In the backup: for each job that uses it, what has been undone.
_PUT_BACK = ".put-back"  # In the backup: the run has its bundled files again, until it is released.
_KEPT_IN = "written-to-earlier-run"
_NOT_OF_A_POINT = (rundir.HOME, rundir.PRUNED)
_WRITTEN_BY_US = (rundir.POINT, rundir.LOG)  # Only their removal counts.


class Changes(NamedTuple):
    written: list[str]
    removed: list[str]


class Backup:
    """The backup of a task's or a point's folder, `home`, as the job `run` uses it."""

    def __init__(self, home: Path, run: Run) -> None:
        self.home, self._run = home, run
        self._copies, self._record = home / rundir.BACKUP, home / rundir.BACKUP_RECORD
        self._originals = self._copies / _ORIGINALS
        self._message = self._copies / _MESSAGES / mark_of(run)

    def make(self, check_for_stop: Callable[[], None]) -> int:
        """Makes the backup, unless another job has. Returns its number of files."""
        with locked(self.home):
            if record := self._current_record():
                return len(record.files)
            if is_listed(self._record):
                self.remove()
            record = self._listing()
            try:
                for name in (*record.files, *record.links):
                    check_for_stop()
                    _copy(self.home / name, self._copies / name)
                    if name in record.files:
                        _link(self.home / name, self._originals / name)
                records.publish(self._record, records.encode(record))
            except OSError as error:
                if not is_disk_full(error):
                    raise
                message = f"the disk has no room for a backup of {self.home}, an earlier run"
                raise HostError(message, "free some with `bundle gc`, or add --no-guard") from None
            return len(record.files)

    def put_back_bundled(self) -> list[str]:
        """A saved path may name the bundle's files, which a run removes once it has succeeded.

        Returns those that the host no longer has.
        """
        with locked(self.home):
            bundled = self._bundled()
            removed = [name for name in bundled if not os.path.lexists(self.home / name)]
            if not removed:
                return []
            self._copies.mkdir(exist_ok=True)
            (self._copies / _PUT_BACK).touch()
            folder, lost = Path(self._run.spec.root, rundir.BLOBS), []
            blobs = {name[:HASH_DIGITS]: name for name in names_in(folder) if "." not in name}
            spare = self._copies / ".partial"  # Other watchers must not see half a file.
            for name in removed:
                digest, (_, modified) = bundled[name]
                try:
                    shutil.copyfile(folder / blobs[digest], spare)
                    os.utime(spare, ns=(modified, modified))
                    os.replace(spare, self.home / name)
                except (KeyError, OSError):
                    lost.append(name)
            return lost

    def changes(self) -> Changes:
        """How the run differs from its backup."""
        then = self._current_record()
        if then is None:
            return Changes([], [])
        now = self._listing()
        written = [name for name, target in now.links.items() if then.links.get(name) != target]
        written += (name for name in now.files if self._is_written(name, then, now))
        if new := now.files.keys() - then.files.keys():  # Another job may have put these back.
            bundled = self._bundled()
            put_back = {n for n in new & bundled.keys() if bundled[n][1] == now.files[n][:2]}
            written = [name for name in written if name not in put_back]
        missing = {*then.files, *then.links} - {*now.files, *now.links}
        # If its copy is gone too, `bundle gc` or a purge has removed it.
        return Changes(sorted(written), sorted(n for n in missing if self._has_copy(n, then)))

    def undo_changes(self) -> str | None:
        """Restores the run, and tells each job that uses it, since any may be the writer."""
        if is_listed(self._record):
            with locked(self.home):
                if message := self.restore():
                    self._message.parent.mkdir(parents=True, exist_ok=True)
                    for mark in (n for n in names_in(self.home) if n.startswith(rundir.USED_BY)):
                        records.publish(self._message.with_name(mark), os.fsencode(message))
        return self.message_of_undoing()

    def message_of_undoing(self) -> str | None:
        """What this job or another has undone, while this one used the backup."""
        return os.fsdecode(read_if_listed(self._message) or b"") or None

    def is_outdated(self) -> bool:
        """Whether the run has been made anew in the same folder, since it was backed up."""
        return is_listed(self.home / rundir.INPUTS) and self._current_record() is None

    def restore(self) -> str | None:
        """What was written goes to the job's own folder. Returns None if nothing has changed."""
        (written, removed), record = self.changes(), self._current_record()
        if not (record and (written or removed)):
            return None
        for name in written:
            kept = self._run.cwd / _KEPT_IN / name.removeprefix(f"{rundir.WORK}/")
            _copy(self.home / name, kept)
            (self.home / name).unlink()
        self._restore_folders(record)
        for name in (name for name in (*written, *removed) if self._has_copy(name, record)):
            self._put_back(name)
        verb, first = ("written", written[0]) if written else ("removed", removed[0])
        message = f"{self.home / first} was {verb}, in an earlier run. That run has been restored"
        kept_by = f", and job {self._run.spec.id} has the new files in {_KEPT_IN}/"
        return message + kept_by if written else message

    def release(self) -> None:
        """Removes the backup, unless another job uses it or a change is still to be undone."""
        with suppress(FileNotFoundError), locked(self.home):  # The run may have been removed.
            self._message.unlink(missing_ok=True)
            if not (is_marked(self.home, rundir.USED_BY) or any(self.changes())):
                if record := self._current_record():
                    self._restore_folders(record)
                if is_listed(self._copies / _PUT_BACK):
                    remove_unchanged_copies(self.home)
                self.remove()

    def remove(self) -> None:
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self._copies, ignore_errors=True)

    def _bundled(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The hash and the stamp of each data file that the run may have removed at its end."""
        inputs = self._inputs()
        if inputs is None or inputs.has_copies:
            return {}
        places = (inputs.hashes.keys() & inputs.files.keys()) - {*inputs.removed, *inputs.inherited}
        return {
            f"{rundir.WORK}/{place}": (inputs.hashes[place], inputs.files[place])
            for place in places
            if inputs.files[place] != rundir.RESUMED
        }

    def _is_written(self, name: str, then: rundir.BackedUp, now: rundir.BackedUp) -> bool:
        before, after = then.files.get(name), now.files[name]
        if name.endswith(".lock") and not (after[0] or (before and before[0])):
            return False  # A library makes such an empty file beside a cache that it reads.
        if before is None or name in _WRITTEN_BY_US:
            return before is None
        if before[:2] != after[:2]:
            return True
        # Another file of the same size and time may have been moved here.
        with suppress(FileNotFoundError):
            return before != after and not (self.home / name).samefile(self._originals / name)
        return False

    def _has_copy(self, name: str, record: rundir.BackedUp) -> bool:
        is_recorded = name in record.files or name in record.links
        return is_recorded and os.path.lexists(self._copies / name)

    def _put_back(self, name: str) -> None:
        copy, original = self._copies / name, self._originals / name
        if original.exists() and rundir.stamp(original) != rundir.stamp(copy):
            original.chmod(original.stat().st_mode | stat.S_IWUSR)
            shutil.copy2(copy, original)
        if not _link(original, self.home / name):
            _copy(copy, self.home / name)

    def _restore_folders(self, record: rundir.BackedUp) -> None:
        for name in sorted(set(self._listing().folders) - set(record.folders), reverse=True):
            shutil.rmtree(self.home / name / "__pycache__", ignore_errors=True)
            with suppress(OSError):  # It holds a lock file.
                (self.home / name).rmdir()
        for name in record.folders:
            (self.home / name).mkdir(parents=True, exist_ok=True)

    def _listing(self) -> rundir.BackedUp:
        files, links, folders = dict[str, tuple[int, ...]](), {}, []
        pending = self._top_paths()
        while pending:
            path = pending.pop()
            with suppress(FileNotFoundError):  # It is being removed.
                name, status = str(path.relative_to(self.home)), path.lstat()
                if stat.S_ISLNK(status.st_mode):
                    links[name] = os.readlink(path)
                elif stat.S_ISREG(status.st_mode):
                    files[name] = status.st_size, status.st_mtime_ns, status.st_ino
                elif stat.S_ISDIR(status.st_mode) and path.name != "__pycache__":
                    pending += path.iterdir()
                    folders.append(name)
        inputs = self._inputs()
        return rundir.BackedUp(
            rundir.layout_of(inputs) if inputs else "", files, links, tuple(folders)
        )

    def _top_paths(self) -> list[Path]:
        """A point's code is told the path of the point's whole folder."""
        home = self.home
        if any((folder / rundir.POINT).exists() for folder in (home, self._copies)):
            names = (name for name in names_in(home) if not name.startswith((".", rundir.WRITING)))
            return [home / name for name in names if name not in _NOT_OF_A_POINT]
        more = home.glob(f"{rundir.MORE_FOLDERS}/*/{rundir.WORK}")
        return [home / rundir.WORK, home / rundir.CHECKPOINT, *more]

    def _inputs(self) -> rundir.Inputs | None:
        return read_if_there(rundir.Inputs, self.home / rundir.INPUTS)

    def _current_record(self) -> rundir.BackedUp | None:
        """The backup's record. Returns None if there is none, or the run was retried since."""
        record = read_if_there(rundir.BackedUp, self._record)
        return record if record and record.is_of(self._inputs()) else None


def restore_own_files(run: Run) -> None:
    """Restores the run before a further attempt, from a backup that a killed job has left."""
    backup = Backup(run.home, run)
    with locked(run.home):
        if message := backup.restore():
            say(f"note: {message}")
        backup.remove()


def _copy(original: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    shutil.copy2(original, copy, follow_symlinks=False)


def _link(original: Path, link: Path) -> bool:
    """Returns False if the original is gone, or the file system has no hard links."""
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(original, link)
    except OSError:
        return False
    return True
