"""The handle on a submitted job, or on one of its calls."""

from __future__ import annotations

import codecs
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast, overload

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.formats import records, rundir
from bundler.jobs.finding import find_job
from bundler.jobs.following import outputs, results
from bundler.jobs.following.poller import Poller, poller_for
from bundler.jobs.following.status import Status
from bundler.jobs.following.tracker import Tracker
from bundler.jobs.following.watching import LogTail, OnLoss, glances
from bundler.jobs.ledger import Record, parse_record
from bundler.schedulers.seams import Ticket
from bundler.transport.connect import persistently
from bundler.transport.seams import Host, Upload

T = TypeVar("T")

_CANCEL_SECONDS = 15


class Job(Generic[T]):
    """A job on a cluster. It outlives this object and this process, and the object pickles."""

    _followed: tuple[Poller, Tracker] | None = None
    _result: tuple[T] | None = None
    # The function and modules that a later job must load, to read this one's result.
    _origin: tuple[object, tuple[str, ...]] | None = None
    _helpers: tuple[Job[Any], ...] = ()  # Jobs that were submitted only to feed this one.

    def __init__(self, record: Record, call: int | None = None) -> None:
        if not isinstance(record, Record):
            message = f"a {type(self).__name__} is made by submitting, and not from {record!r}"
            raise BundleError(message, "find one by its id with bundler.Job.attach(id)")
        self._given, self._call = record, call

    @classmethod
    def attach(cls, job_id: str, cluster: str | None = None) -> Job[Any]:
        """Finds a job by any unique start of its id. With `cluster`, also another machine's."""
        return handle(*find_job(job_id, cluster))

    @property
    def id(self) -> str:
        return self._record.id + ("" if self._call is None else f".{self._call}")

    def status(self) -> rundir.State:
        return self._look().state

    @overload
    def logs(self, follow: Literal[False] = False) -> str: ...

    @overload
    def logs(self, follow: Literal[True]) -> Iterator[str]: ...

    def logs(self, follow: bool = False) -> str | Iterator[str]:
        """The output so far; or, with `follow`, its lines as they come, until the job ends."""
        lines = lines_of(self._log(follow))
        return lines if follow else "".join(lines)

    def result(self, timeout: float | None = None) -> T:
        """Waits, and returns the function's value or raises its exception.

        Raises `JobError` if the job ended in another way, and `TimeoutError` after `timeout`
        seconds, which leaves the job running.
        """
        if self._result is None:
            if self._wait(timeout).state != "succeeded":
                for helper in self._helpers:  # If one of these failed, that is the cause.
                    helper.result()
            self._result = (cast(T, results.value_of(self._host, self._tracker, self._call)),)
        return self._result[0]

    def pull(self, to: str | Path | None = None, force: bool = False) -> list[Path]:
        """Fetches the files that it has written so far, as `bundle pull` does, and lists them.

        A local file that differs is left alone and raises `BundleError`, unless `force` is set.
        """
        found, record = self._outputs(checkpoints=False), self._record
        folder = Path(to).absolute() if to else outputs.default_destination(record, Path.cwd())
        verdicts = dict(outputs.pull(self._host, record.id, found, folder, force))
        if kept := [str(path) for path, verdict in verdicts.items() if verdict == "kept"]:
            hint = "replace them with force=True, or fetch elsewhere with to="
            raise outputs.left_alone(kept, hint)
        return list(verdicts)

    def cancel(self) -> bool:
        """Ends the job. Returns False if it had ended already."""
        if self._look().has_ended:
            return False
        self._cancel_soon()
        for helper in self._helpers:
            helper.cancel()
        if self._call is not None and self._call not in self._tracker.running:
            return True  # It is passed over when its turn comes.
        with suppress(TimeoutError):
            return self._wait(_CANCEL_SECONDS).state == "cancelled"
        return True

    def retry(self, **resources: Any) -> None:
        """Queues an ended job again, with its checkpoints. Calls that succeeded are not repeated.

        The keywords are resources, as for `ship`, and replace those that it had.
        """
        from bundler.config.resources import read_resources
        from bundler.jobs.progress import Progress
        from bundler.jobs.submitting.retrying import retry

        for helper in self._helpers:
            if helper.status() != "succeeded":
                helper.retry(**resources)
        record = retry(self._record, self._call, read_resources(resources, "Job.retry"), Progress())
        self._poller.track(record, is_fresh=True)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        async def wait() -> T:
            # No thread is held between looks, so any number of jobs can be awaited at once.
            pause = 0.02
            while not (await asyncio.to_thread(self._look)).has_ended:
                await asyncio.sleep(pause := min(pause * 1.2, 2))
            return await asyncio.to_thread(self.result)

        return wait().__await__()

    def __repr__(self) -> str:
        record = self._record
        return f"<{type(self).__name__} {self.id}: {record.entry} on {record.address.name}>"

    def __reduce__(self) -> Any:
        # Users keep such pickles, so this holds a versioned record, and none of its classes.
        return Job._unpickle, (records.encode(self._record), self._call)

    @staticmethod
    def _unpickle(record: bytes, call: int | None) -> Job[Any]:
        return handle(parse_record(record, "a pickled job"), call)

    def _follow(self, is_fresh: bool = False) -> tuple[Poller, Tracker]:
        if self._followed is None:
            poller = poller_for(self._record)
            self._followed = poller, poller.track(self._record, is_fresh)
        return self._followed

    def _part(self, call: int) -> Job[Any]:
        job: Job[Any] = Job(self._record, call)
        job._followed, job._origin = self._follow(), self._origin
        return job

    @property
    def _record(self) -> Record:
        return self._followed[1].record if self._followed else self._given

    @property
    def _poller(self) -> Poller:
        return self._follow()[0]

    @property
    def _tracker(self) -> Tracker:
        return self._follow()[1]

    @property
    def _host(self) -> Host:
        return self._poller.host

    @property
    def _task(self) -> int | None:
        return None if self._call is None else self._tracker.task_of(self._call)

    def _known(self) -> Status:
        with self._poller.lock:
            tracker = self._tracker
            return tracker.status if self._call is None else tracker.call_status(self._call)

    def _look(self) -> Status:
        if self._call not in self._tracker.entries:
            persistently(lambda: self._poller.look([self._tracker]))
        return self._known()

    def _watch(
        self, with_log: bool, timeout: float | None = None, on_loss: OnLoss = None
    ) -> Iterator[Status | bytes]:
        """Yields each change of status and each new piece of the log, and last the final status."""
        tail, before = LogTail(self._host, self._tracker, self._task), None
        for _ in glances(self._poller, [self._tracker], timeout, on_loss):
            status = self._known()
            if status != before and not status.has_ended:
                yield (before := status)
            yield from tail.read(on_loss) if with_log else ()
            if status.has_ended:
                yield status
                return

    def _wait(self, timeout: float | None) -> Status:
        if self._call in self._tracker.entries:
            return self._known()
        *_, last = self._watch(with_log=False, timeout=timeout)
        return cast(Status, last)

    def _log(self, follow: bool) -> Iterator[bytes]:
        results.require(self._host, self._record, self._record.folder)
        if follow:
            return (news for news in self._watch(with_log=True) if isinstance(news, bytes))
        self._begun()
        return LogTail(self._host, self._tracker, self._task).read()

    def _begun(self) -> list[int]:
        """Its tasks that have a folder."""
        if self._record.tasks > 1:
            self._look()
        return sorted(self._tracker.begun) if self._task is None else [self._task]

    def _outputs(self, checkpoints: bool) -> Iterator[outputs.Output]:
        results.require(self._host, self._record, self._record.folder)
        return outputs.list_outputs(self._host, self._record, self._begun(), checkpoints)

    def _view(self) -> rundir.ResultView:
        return results.view_of(self._host, self._tracker, self._call)

    def _as_result(self) -> tuple[str, rundir.Calls | None, int | None] | None:
        """Where on the host its result will be, for a job that takes it as an argument."""
        return self._record.folder, self._record.work.calls, self._call

    def _cancel_soon(self) -> None:
        persistently(self._send_cancel)

    def _send_cancel(self) -> None:
        record = self._record
        if self._call is not None:
            name = f"{rundir.CANCELLED_CALLS}/{self._call}"
            self._host.put([Upload.of(record.task_file(name, self._task or 0), b"")])
            return
        # The mark outlasts the scheduler's memory, and stops a runner that has yet to start.
        self._host.put([Upload.of(f"{record.folder}/{rundir.CANCELLED}", b"")])
        for ticket in record.tickets:
            reply = self._host.run(self._poller.scheduler.cancel(Ticket(ticket, record.id)))
            self._poller.hurry()
            if reply.status and not self._look().has_ended:
                raise HostError(
                    f"job {self.id} could not be cancelled{quoted(reply.output)}",
                    "it is marked, and will stop as soon as it starts; or try again",
                )


def handle(record: Record, call: int | None = None) -> Job[Any]:
    from bundler.jobs.maps import Map

    is_map = call is None and record.work.calls and record.work.calls.count
    return Map(record) if is_map else Job(record, call)


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        *lines, rest = (rest + text).split("\n")
        yield from (f"{line}\n" for line in lines)
    if rest:
        yield rest
