"""The backup of an ended run, which is kept while later jobs could write into that run's folder.

Those jobs share one backup, and the last of them removes it. If they are killed it stays, and
the next job that uses the folder restores the run from it.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.errors import HostError, is_disk_full
from bundle_runner.formats import records, rundir
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.folder_use import is_marked, locked, mark_of
from bundle_runner.supervision.node import say
from bundle_runner.system.shared_files import is_listed, names_in, read_if_listed

_MESSAGES = ".undone"  # In the backup: for each job that uses it, what has been undone.
_KEPT_IN = "written-to-earlier-run"


class Changes(NamedTuple):
    written: list[str]
    removed: list[str]


class Backup:
    """That of a task's or a point's folder, `home`, as the job `run` uses it."""

    def __init__(self, home: Path, run: Run) -> None:
        self.home, self._run = home, run
        self._copies, self._record = home / rundir.BACKUP, home / rundir.BACKUP_RECORD
        self._message = self._copies / _MESSAGES / mark_of(run)

    def make(self) -> int:
        """Does nothing if another job has made it. Returns its number of files."""
        with locked(self.home):
            if record := self._current_record():
                return len(record.files)
            self.remove()
            record = self._listing()
            try:
                for name in (*record.files, *record.links):
                    _copy(self.home / name, self._copies / name)
                records.publish(self._record, records.encode(record))
            except OSError as error:
                if not is_disk_full(error):
                    raise
                message = f"the disk has no room for a backup of {self.home}, an earlier run"
                raise HostError(message, "free some with `bundle gc`, or add --no-guard") from None
            return len(record.files)

    def changes(self) -> Changes:
        """A file whose copy is gone too was removed by `bundle gc`, or by a purge."""
        then = self._current_record()
        if then is None:
            return Changes([], [])
        now = self._listing()
        before, after = {**then.files, **then.links}, {**now.files, **now.links}
        written = (name for name, state in after.items() if before.get(name) != state)
        return Changes(
            sorted(n for n in written if not (_is_lock(n, now) and _is_lock(n, then))),
            sorted(n for n in before.keys() - after.keys() if os.path.lexists(self._copies / n)),
        )

    def undo_changes(self) -> str | None:
        """Says what this job or another has undone, since any of them may have made the change."""
        if is_listed(self._record):
            with locked(self.home):
                if message := self.restore():
                    self._message.parent.mkdir(parents=True, exist_ok=True)
                    for mark in (n for n in names_in(self.home) if n.startswith(rundir.USED_BY)):
                        records.publish(self._message.with_name(mark), os.fsencode(message))
        return self.undone()

    def undone(self) -> str | None:
        return os.fsdecode(read_if_listed(self._message) or b"") or None

    def is_outdated(self) -> bool:
        """Whether the run has been made anew in the same folder, since it was backed up."""
        return is_listed(self.home / rundir.INPUTS) and self._current_record() is None

    def restore(self) -> str | None:
        """What was written goes to the job's own folder. Returns None if nothing has changed."""
        written, removed = self.changes()
        if not (written or removed):
            return None
        for name in written:
            kept = self._run.cwd / _KEPT_IN / name.removeprefix(f"{rundir.WORK}/")
            kept.unlink(missing_ok=True)
            _copy(self.home / name, kept)
        for name in (*written, *removed):
            file, copy = self.home / name, self._copies / name
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            # Other runs may have hard links to the file, and then it is restored in place.
            elif not (_is_plain(file) and _is_plain(copy) and file.stat().st_nlink > 1):
                with suppress(FileNotFoundError, NotADirectoryError):
                    file.unlink()
        for name in (name for name in (*written, *removed) if os.path.lexists(self._copies / name)):
            _copy(self._copies / name, self.home / name)
        verb, first = ("written", written[0]) if written else ("removed", removed[0])
        message = f"{self.home / first} was {verb}, in an earlier run. That run has been restored"
        kept_by = f", and job {self._run.spec.id} has the new files in {_KEPT_IN}/"
        return message + kept_by if written else message

    def release(self) -> None:
        """Removes it, unless another job uses it or a change is still to be undone."""
        with suppress(FileNotFoundError), locked(self.home):  # The run may have been removed.
            self._message.unlink(missing_ok=True)
            if not (is_marked(self.home, rundir.USED_BY) or any(self.changes())):
                self.remove()

    def remove(self) -> None:
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self._copies, ignore_errors=True)

    def _listing(self) -> rundir.BackedUp:
        home, files, links = self.home, dict[str, tuple[int, ...]](), {}
        pending = [home / rundir.WORK, home / rundir.CHECKPOINT]
        if (home / rundir.POINT).exists():
            pending += (home / name for name in rundir.outputs_of_point(names_in(home)))
        else:
            pending += home.glob(f"{rundir.MORE_FOLDERS}/*/{rundir.WORK}")
        while pending:
            path = pending.pop()
            with suppress(FileNotFoundError):  # It is being removed.
                if path.is_symlink():
                    links[str(path.relative_to(home))] = os.readlink(path)
                elif path.is_file():
                    files[str(path.relative_to(home))] = rundir.stamp(path)
                elif path.is_dir() and path.name != "__pycache__":
                    pending += path.iterdir()
        return rundir.BackedUp(self._layout(), files, links)

    def _layout(self) -> str:
        inputs = read_if_there(rundir.Inputs, self.home / rundir.INPUTS)
        return rundir.layout_of(inputs) if inputs else ""

    def _current_record(self) -> rundir.BackedUp | None:
        """A runner from an earlier release makes a further attempt without removing the backup."""
        record = read_if_there(rundir.BackedUp, self._record)
        return record if record and record.layout == self._layout() else None


def restore_own_files(run: Run) -> None:
    """Before a further attempt, from the backup that a killed job has left."""
    backup = Backup(run.home, run)
    with locked(run.home):
        if message := backup.restore():
            say(f"note: {message}")
        backup.remove()


def _copy(original: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(original, copy, follow_symlinks=False)


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_lock(name: str, listing: rundir.BackedUp) -> bool:
    """Whether it is absent or empty. A library makes such a file beside a cache that it reads."""
    return name.endswith(".lock") and not listing.files.get(name, (0,))[0]
