"""Fetches what an ended call has left: its value, its exception, or the value as text."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from bundle_runner.errors import BundleError, HostError, JobError
from bundle_runner.formats import rundir
from bundler.jobs.job_records import Record
from bundler.jobs.not_sent import with_fix
from bundler.jobs.status import RemoteTraceback, Status, job_error
from bundler.jobs.tracker import Tracker
from bundler.transfer.fetch import read_file
from bundler.transport.base import Span, Store
from bundler.transport.connect import with_reconnect


def value_of(store: Store, tracker: Tracker, call: int | None) -> object:
    """Raises what the call raised. For a whole run of many calls, the list of their values."""
    calls = tracker.record.work.calls
    if call is None and calls and calls.count is not None:
        return [value_of(store, tracker, each) for each in range(calls.count)]
    status = tracker.status if call is None else tracker.call_status(call)
    if status.state != "succeeded":
        raise exception_of(store, tracker, call, status)
    return _unpickle(store, tracker, call, rundir.RESULT)


def view_of(store: Store, tracker: Tracker, call: int | None) -> rundir.ResultView:
    calls = tracker.record.work.calls
    if calls is None:
        content = _read(store, tracker.record, tracker.record.task_file(rundir.RESULT_VIEW))
        return rundir.parse(rundir.ResultView, b"".join(content))
    wanted = sorted(tracker.entries) if call is None else [call]
    views = [tracker.entries[each].view or rundir.ResultView("None", "null") for each in wanted]
    if call is not None:
        return views[0]
    from bundle_runner.calls.result_view import listed

    return listed(views)


def exception_of(store: Store, tracker: Tracker, call: int | None, status: Status) -> BaseException:
    error: object = None
    status = with_fix(store, tracker.record, tracker.task_of(call or 0), status)
    failure, name = status.failure, _name(tracker, call)
    if failure and failure.kind == "exception":
        # If its class is not to be had here, the text still tells everything.
        with suppress(BundleError):
            error = _unpickle(store, tracker, call, rundir.EXCEPTION)
    if not isinstance(error, Exception):
        error = job_error(name, status)
    if failure and failure.traceback:
        where = f"in job {name} on {tracker.record.address.name}"
        hint = f"\n  hint: {failure.hint}" if failure.hint else ""
        error.__cause__ = RemoteTraceback(f"{where}\n{failure.traceback.rstrip()}{hint}")
    return error


def require(store: Store, record: Record, path: str) -> None:
    if with_reconnect(lambda: store.sizes([path])) == [None]:
        message = f"{path} is not on {record.address.name}"
        raise HostError(message, "it may have been purged: ship the job again")


def _unpickle(store: Store, tracker: Tracker, call: int | None, name: str) -> object:
    record = tracker.record
    entry = None if call is None else tracker.entries.get(call)
    path = record.task_file(
        (entry.file or rundir.JOURNAL) if entry else name, tracker.task_of(call or 0)
    )
    content: Iterable[bytes] = (
        [entry.inline] if entry and not entry.file else _read(store, record, path)
    )
    try:
        if isinstance(content, list):
            return pickle.loads(content[0])
        return pickle.load(io.BufferedReader(_Chunks(content)))
    except (HostError, KeyboardInterrupt):
        raise
    except BaseException as error:  # Importing its class's module may call `sys.exit`.
        missing = getattr(error, "name", None) if isinstance(error, ImportError) else None
        job = _name(tracker, call)
        raise JobError(
            f"the result of job {job} cannot be loaded here: {error}",
            f"install or define {missing or 'what is missing'} here, and ask again: it stays in "
            f"{path}, and `bundle result {job}` shows it as text",
            "succeeded",
        ) from error


class _Chunks(io.RawIOBase):
    """Lets a pickle be loaded as it arrives, with no copy on this machine's disk."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _read(store: Store, record: Record, path: str) -> Iterator[bytes]:
    is_empty = True
    for chunk in read_file(store, Span(path)):
        is_empty = False
        yield chunk
    if is_empty:
        require(store, record, path)


def _name(tracker: Tracker, call: int | None) -> str:
    return tracker.record.id + ("" if call is None else f".{call}")
