"""Runs a job on a container's own disk, and carries its files from and to a mounted bucket.

python3 bucket_sync.py MOUNT ROOT RUN START

A bucket has no links and no locks, and shows a file only once it is closed, so a job cannot run in
one. START is a shell line that starts the job in the background and prints its process group. The
laptop sends this file with each job, so it stands alone.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SAVE_SECONDS = 60  # How much of its outputs and checkpoints a job loses if it is killed outright.
LEAST_PAUSE = 1.0
LAST_TRIES = 3
DYING_SECONDS = 15

# Each tells the laptop that other files are there, so it is read before them and written after.
MARKS = ("journal.jsonl", "interruption.json", "outcome.json")
LOG = "job.log"
LINKED = ("work", "checkpoint", LOG)  # From a task to its home, if it has one elsewhere.

Stamp = tuple[int, int]


class BucketSync:
    def __init__(self, mount: Path, root: Path, run: Path) -> None:
        self.mount, self.root, self.run = mount, root, run
        self.stamps: dict[Path, Stamp] = {}  # Of the files here, as the bucket has them.
        self.homes: dict[Path, Path] = {}  # Of a sweep's tasks.
        self.echoed = 0

    def there(self, path: Path) -> Path:
        return self.mount / path.relative_to(self.root)

    def fetch_job(self) -> None:
        spec = json.loads(self.there(self.run / "run.json").read_bytes())
        self.homes = {self.run / f"calls/{n}": Path(home) for n, home in enumerate(spec["homes"])}
        sent = (spec["packages"].get(key) for key in ("uploaded", "pip", "private"))
        names = (spec["code"], spec.get("function"), *spec["arguments"], *sent, *spec["homes"])
        for path in (self.run, *map(Path, filter(None, names))):
            self.fetch(path)

    def fetch(self, path: Path) -> None:
        source = self.there(path)
        links = {task / name for task in self.homes for name in LINKED}  # The runner makes these.
        for file in files_in(source) if source.is_dir() else [source]:
            here = self.root / file.relative_to(self.mount)
            if links.isdisjoint((here, *here.parents)):
                here.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, here)
                self.stamps[here] = stamp(here)

    def fetch_cancellations(self) -> None:
        source = self.there(self.run)
        for mark in (*source.glob("CANCELLED"), *source.glob("calls/*/cancelled/*")):
            if not (here := self.run / mark.relative_to(source)).exists():
                self.fetch(here)

    def echo(self) -> None:
        """The service keeps what the container prints, even when it is killed."""
        with suppress(FileNotFoundError), open(self.run / LOG, "rb") as log:
            log.seek(self.echoed)
            shutil.copyfileobj(log, sys.stdout.buffer)
            self.echoed = log.tell()
            sys.stdout.buffer.flush()

    def save(self, everything: bool) -> None:
        tasks = sorted(self.run.glob("calls/[0-9]*"))
        marks = {}
        for mark in (task / name for task in tasks for name in reversed(MARKS)):
            with suppress(FileNotFoundError):
                if (now := stamp(mark)) != self.stamps.get(mark):
                    marks[mark] = (now, mark.read_bytes())
        with_news = {mark.parent for mark in marks}
        for task in tasks:
            is_due = everything or task in with_news
            for file in self.files_of(task) if is_due else (task / "STARTED", task / LOG):
                self.save_file(file)
        self.save_file(self.run / LOG)
        # Old checkpoints go only once the new ones are safe.
        for file in list(self.stamps):
            if (everything or file.name in MARKS) and not file.exists():
                self.there(file).unlink(missing_ok=True)
                del self.stamps[file]
        for mark, (now, data) in reversed(marks.items()):
            self.write(mark, iter([data]))
            self.stamps[mark] = now

    def files_of(self, task: Path) -> Iterator[Path]:
        for attempt in task.glob("attempts/*"):  # A bucket keeps no empty folder.
            (attempt / "made").open("a").close()
        home = self.homes.get(task)
        inputs: dict[Path, tuple[int, ...]] = {}
        for folder in (task, *task.glob("more/*")):
            with suppress(FileNotFoundError):
                listed = json.loads((folder / "inputs.json").read_bytes())["files"]
                works = (folder / "work", (home or folder) / "work")
                inputs.update(
                    {w / name: tuple(laid) for name, laid in listed.items() for w in works}
                )
        # A bucket has no links, so a home's files are saved under both of their names.
        folders = [task, *(task / name for name in LINKED), home] if home else [task]
        yield task / LOG
        for file in (file for folder in folders for file in files_in(folder)):
            is_private = file.parent == task and file.name in (*MARKS, "token")
            with suppress(FileNotFoundError):
                if not is_private and inputs.get(file) != stamp(file):
                    yield file

    def save_file(self, file: Path) -> None:
        try:
            now = stamp(file)
            if now == self.stamps.get(file):
                return
            source = open(file, "rb")  # noqa: SIM115
        except FileNotFoundError:  # The job has removed it meanwhile.
            return
        with source:
            self.write(file, iter(lambda: source.read(1 << 20), b""))
        self.stamps[file] = now

    def write(self, file: Path, chunks: Iterator[bytes]) -> None:
        self.there(file).parent.mkdir(parents=True, exist_ok=True)
        with open(self.there(file), "wb") as output:
            output.writelines(chunks)
            output.flush()
            os.fsync(output.fileno())  # Or the mount may upload it later, and out of order.

    def synchronize(self, everything: bool) -> bool:
        self.echo()
        try:
            self.fetch_cancellations()
            self.save(everything)
        except OSError as error:
            if everything:
                with open(self.run / LOG, "a") as log:
                    print(f"the job's files could not be saved to its bucket: {error}", file=log)
                self.echo()
            return False
        return True


def files_in(folder: Path) -> Iterator[Path]:
    """The deepest first, since a result at the top vouches for what lies below it."""
    for parent, _, names in os.walk(folder, topdown=False):
        for file in (Path(parent, name) for name in names):
            if file.is_file() and not file.is_symlink() and file.parent.name != "__pycache__":
                yield file


def stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def signal_group(group: int, number: int) -> bool:
    """Whether any of it is left."""
    with suppress(ChildProcessError):  # A container's first process is handed all orphans.
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    with suppress(ProcessLookupError):
        os.killpg(group, number)
        return True
    return False


def main(mount: str, root: str, run: str, start: str) -> int:
    sync = BucketSync(Path(mount), Path(root), Path(run))
    try:
        sync.fetch_job()
    except OSError as error:
        print(f"the job's files could not be fetched from its bucket: {error}")
        return 3
    shell = subprocess.Popen(["bash", "-c", f"{start}; wait $!"], cwd=run, stdout=subprocess.PIPE)
    assert shell.stdout
    group = int(shell.stdout.readline())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: signal_group(group, signal.SIGTERM))
    saved_at = time.monotonic()
    while shell.poll() is None:
        began = time.monotonic()
        is_due = began > saved_at + SAVE_SECONDS
        sync.synchronize(is_due)
        saved_at = time.monotonic() if is_due else saved_at
        # A log is sent whole each time, so a long one is sent less often.
        pause = min(max(LEAST_PAUSE, 4 * (time.monotonic() - began)), SAVE_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(pause)
    deadline = time.monotonic() + DYING_SECONDS
    while signal_group(group, 0) and time.monotonic() < deadline:  # The tasks of a cancelled map.
        time.sleep(0.1)
    for tried in range(LAST_TRIES):
        time.sleep(tried * LEAST_PAUSE)
        if sync.synchronize(everything=True):
            return shell.returncode
    return 3


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
