"""Many calls in few files: a task's inbox of orders, and its journal of what came of them.

Both only grow, and a reader takes whole items alone, so it may read while another writes.
"""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Optional

from bundle_runner.errors import is_disk_full
from bundle_runner.formats import records, rundir
from bundle_runner.frozen import frozen
from bundle_runner.system.shared_files import is_listed, names_in

RESULT_PREFIX = "result-"  # In the task's folder: the pickles that are too large for a line.
MOST_INLINE_BYTES = 64 << 10
INITIALIZER = -1  # In place of a call's number: it is made in each new process, before the rest.


@frozen
class Order:
    """A line of the inbox. The function's pickle follows it, and then the arguments'."""

    call: Optional[int]  # None closes the inbox.
    function_size: int = 0
    size: int = 0
    function: Optional[str] = None  # A name for it, under which later orders need not repeat it.
    bundle: Optional[str] = None  # The code that it needs, where a worker may be given newer.
    is_ahead: bool = False  # Sent in the hope that those before it are short.
    format: int = rundir.FORMAT

    def line(self) -> bytes:
        return records.encode(self) + b"\n"


CLOSING = Order(None).line()


@frozen
class LogRecord:
    logger: str
    level: int
    text: str


@frozen
class JournalEntry:
    """One change in the state of one call."""

    call: int
    state: rundir.State
    round: int = 0
    failure: Optional[rundir.Failure] = None
    seconds: float = 0.0
    view: Optional[rundir.ResultView] = None
    pickle: Optional[str] = None  # The value or the exception, in base 64; or else in `file`.
    file: Optional[str] = None
    log: Optional[LogRecord] = None
    is_fatal: bool = False  # It took its process with it.
    folder: Optional[int] = None  # The working folder that it begins in, if calls are apart.
    format: int = rundir.FORMAT

    @property
    def inline(self) -> bytes:
        return base64.b64decode(self.pickle or "")

    def settles(self, round: int) -> bool:
        """A retry forgets the failures before it."""
        has_ended = self.state not in rundir.UNFINISHED
        return self.state == "succeeded" or (has_ended and self.round == round)


def parse_entries(data: bytes) -> tuple[list[JournalEntry], int]:
    """Those that are whole, and how many bytes they take."""
    whole = data[: data.rfind(b"\n") + 1]
    return [rundir.parse(JournalEntry, line) for line in whole.splitlines()], len(whole)


class Journal:
    """A task's file of entries, which only grows."""

    def __init__(
        self, task: Path, round: int, make_room: Callable[[Path], bool] = lambda path: False
    ) -> None:
        """`make_room` is called for the file on a full disk, and says whether it has helped."""
        self._path, self._round, self._offset = task / rundir.JOURNAL, round, 0
        self._make_room = make_room
        self.settled: dict[int, rundir.State] = {}
        self.running: set[int] = set()
        self.owners: dict[int, int] = {}  # For each working folder, the last call that began there.

    def catch_up(self) -> None:
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            entries, size = parse_entries(file.read())
            self._offset += size
            for entry in entries:
                if entry.folder is not None:
                    self.owners[entry.folder] = entry.call
                if entry.settles(self._round):
                    self.settled[entry.call] = entry.state
                    self.running.discard(entry.call)
                elif entry.state == "running" and not entry.log:
                    self.running.add(entry.call)

    def take_over(self) -> set[int]:
        """From a writer that has gone, perhaps in mid-line. Gives the calls that it was making."""
        self.catch_up()
        with suppress(FileNotFoundError):
            os.truncate(self._path, self._offset)
        unfinished, self.running = self.running, set()
        return unfinished

    def add(self, entry: JournalEntry) -> None:
        while True:
            size = None
            try:
                # Closing it is what makes NFS show the line to other nodes.
                with open(self._path, "ab") as file:
                    size = file.tell()
                    file.write(records.encode(entry) + b"\n")
                return
            except OSError as error:
                if size is not None:
                    os.truncate(self._path, size)
                if not is_disk_full(error) or not self._make_room(self._path):
                    raise


@frozen
class Parcel:
    """An order, with the places in the inbox of its two pickles."""

    order: Order
    function: Optional[range]
    arguments: range


class Inbox:
    """A task's file of calls to make, which only grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._functions: dict[Optional[str], range] = {}

    def arrivals(self) -> Iterator[Parcel]:
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                order = rundir.parse(Order, line)
                function = range(file.tell(), file.tell() + order.function_size)
                arguments = range(function.stop, function.stop + order.size)
                if arguments.stop > size:
                    return
                if order.function and function:
                    self._functions[order.function] = function
                self._offset = file.seek(arguments.stop)
                yield Parcel(order, function or self._functions.get(order.function), arguments)


def cancelled_calls(task: Path) -> set[int]:
    folder = task / rundir.CANCELLED_CALLS
    return (
        {int(name) for name in names_in(folder) if name.isdigit()} if is_listed(folder) else set()
    )
