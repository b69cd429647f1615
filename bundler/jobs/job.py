"""The handle on a submitted job."""

from __future__ import annotations

import codecs
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast, overload

from bundle_runner import rundir
from bundle_runner.errors import BundleError, HostError, JobError, quoted
from bundler.config.files import read_variables
from bundler.config.folders import cache_folder
from bundler.jobs import ledger
from bundler.jobs.endings import RemoteTraceback, job_error
from bundler.jobs.ledger import Record
from bundler.jobs.status import Status, observe
from bundler.jobs.watching import read_file, watch
from bundler.schedulers import scheduler_named
from bundler.schedulers.seams import Ticket
from bundler.transport.agent import Agent
from bundler.transport.connect import connect
from bundler.transport.seams import Span, Upload

T = TypeVar("T")

_CANCEL_SECONDS = 15


class Job(Generic[T]):
    """A job on a cluster. It outlives this object and this process, and the object pickles."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._result: tuple[T] | None = None

    @classmethod
    def attach(cls, job_id: str) -> Job[Any]:
        """Finds a job that was submitted from this machine, by any unique start of its id."""
        return cls(ledger.find_record(job_id))

    @property
    def id(self) -> str:
        return self._record.id

    def status(self) -> rundir.State:
        return observe(self._host, [self._record])[0].state

    @overload
    def logs(self, follow: Literal[False] = False) -> str: ...

    @overload
    def logs(self, follow: Literal[True]) -> Iterator[str]: ...

    def logs(self, follow: bool = False) -> str | Iterator[str]:
        """The output so far; or, with `follow`, its lines as they come, until the job ends."""
        lines = _lines(self._log(follow))
        return lines if follow else "".join(lines)

    def result(self, timeout: float | None = None) -> T:
        """Waits, and returns the function's value or raises its exception.

        Raises `JobError` if the job ended in another way, and `TimeoutError` after `timeout`
        seconds, which leaves the job running.
        """
        if self._result is None:
            status = self._wait(timeout)
            if status.state != "succeeded":
                raise self._exception(status)
            self._result = (cast(T, self._unpickle(rundir.RESULT)),)
        return self._result[0]

    def cancel(self) -> bool:
        """Ends the job. Returns False if it had ended already."""
        record = self._record
        if self.status() not in rundir.UNFINISHED:
            return False
        # The mark outlasts the scheduler's memory, and stops a runner that has yet to start.
        self._host.put([Upload.of(f"{record.folder}/{rundir.CANCELLED}", b"")])
        if record.ticket:
            reply = self._host.run(
                scheduler_named(record.scheduler).cancel(Ticket(record.ticket, record.id))
            )
            if reply.status and self.status() in rundir.UNFINISHED:
                raise HostError(
                    f"job {self.id} could not be cancelled{quoted(reply.output)}", "try again"
                )
            with suppress(TimeoutError):
                return self._wait(_CANCEL_SECONDS).state == "cancelled"
        return True

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self._record.entry} on {self._record.address.name}>"

    def __reduce__(self) -> tuple[type[Job[T]], tuple[Record]]:
        return type(self), (self._record,)

    @cached_property
    def _host(self) -> Agent:
        record = self._record
        folder = Path(record.project)
        # The project's root, where `.env` usually lies, is as far up as `cwd` is deep.
        variables = read_variables(folder, *folder.parents[: len(Path(record.cwd).parts)])
        return connect(record.address, variables, record.host_python)

    def _wait(self, timeout: float | None) -> Status:
        *_, last = watch(self._host, self._record, with_log=False, timeout=timeout)
        return cast(Status, last)

    def _log(self, follow: bool) -> Iterator[bytes]:
        self._require(self._record.folder)
        if follow:
            return (
                news for news in watch(self._host, self._record, True) if isinstance(news, bytes)
            )
        return read_file(self._host, Span(f"{self._record.folder}/{rundir.LOG}"))

    def _read(self, name: str) -> Iterator[bytes]:
        path = self._record.call_file(name)
        self._require(path)
        return read_file(self._host, Span(path))

    def _require(self, path: str) -> None:
        if self._host.sizes([path]) == [None]:
            message = f"{path} is not on {self._record.address.name}"
            raise HostError(message, "it may have been purged: ship the job again")

    def _view(self) -> rundir.ResultView:
        return rundir.parse(rundir.ResultView, b"".join(self._read(rundir.RESULT_VIEW)))

    def _unpickle(self, name: str) -> object:
        with tempfile.TemporaryFile(dir=cache_folder("results")) as file:
            file.writelines(self._read(name))
            file.seek(0)
            try:
                return pickle.load(file)
            except Exception as error:
                raise JobError(
                    f"the result of job {self.id} cannot be loaded here: {error}",
                    "install or define what is missing, and ask again; "
                    f"`bundle result {self.id}` shows it as text",
                    "succeeded",
                ) from error

    def _exception(self, status: Status) -> BaseException:
        error: object = None
        failure = status.failure
        if failure and failure.kind == "exception":
            # If its class is not to be had here, the text still tells everything.
            with suppress(BundleError):
                error = self._unpickle(rundir.EXCEPTION)
        if not isinstance(error, Exception):
            error = job_error(self.id, status)
        if failure and failure.traceback:
            where = f"in job {self.id} on {self._record.address.name}"
            error.__cause__ = RemoteTraceback(f"{where}\n{failure.traceback.rstrip()}")
        return error


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        *lines, rest = (rest + text).split("\n")
        yield from (f"{line}\n" for line in lines)
    if rest:
        yield rest
