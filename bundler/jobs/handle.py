"""A submitted job, or one of its calls, as our own code follows it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from bundle_runner.errors import HostError, quoted, warn
from bundle_runner.formats import rundir
from bundler.backends.scheduler import SchedulerJobId
from bundler.jobs import outputs, results
from bundler.jobs.job_records import Record
from bundler.jobs.poller import Poller, poller_for
from bundler.jobs.status import Status
from bundler.jobs.tracker import Tracker
from bundler.jobs.watching import LogTail, OnLoss, poll, raise_if_never_starts
from bundler.serialize import Origin
from bundler.transfer import fetch
from bundler.transport.base import DiskFull, Host, Span, Upload, until
from bundler.transport.connect import with_reconnect

if TYPE_CHECKING:
    from bundler.serialize.seeded_generators import SentGenerators
    from bundler.transfer.pull import Verdict

_CANCEL_SECONDS = 15
_MOST_LISTED_TASKS = 20


class JobHandle:
    """What `bundler.Job` stands on. Nothing is contacted until it is asked something."""

    def __init__(
        self,
        record: Record,
        call: int | None = None,
        origin: Origin | None = None,
        followed: tuple[Poller, Tracker] | None = None,
    ) -> None:
        self._given, self.call, self.origin, self._followed = record, call, origin, followed
        self.helpers: tuple[JobHandle, ...] = ()  # Jobs that were submitted only to feed this one.
        self.is_from_cache = False  # Then it was not this process that submitted it.
        self.pulls = bool(record.resources.pull)  # Whoever waits for the job fetches its files.
        self.generators: SentGenerators | None = None  # The random states that the job was sent.

    @property
    def id(self) -> str:
        return self.record.name_of(self.call)

    @property
    def entry(self) -> str:
        commands = self.record.work.point_commands
        return commands[self.call] if commands and self.call is not None else self.record.entry

    @property
    def name(self) -> str:
        """The point's name, the job's own, or else its id."""
        record, call = self.record, self.call
        if record.work.homes and call is not None:
            return record.point_name(call)
        return (record.resources.name or record.id) + self.id.removeprefix(record.id)

    @property
    def home(self) -> str | None:
        """What holds its one working folder, as of the last look. None if it has none, or many."""
        record, task = self.record, self.task or 0
        if self.call is None and record.has_several_folders:
            return None
        if record.work.homes:
            return record.work.homes[task]
        owners = self.tracker.owners.get(task) if record.keeps_calls_apart else {0: self.call}
        numbers = (number for number, owner in (owners or {}).items() if owner == self.call)
        folders = (record.task_file(rundir.numbered_folder(number), task) for number in numbers)
        return next((folder.rstrip("/") for folder in folders), None)

    def follow(self, is_fresh: bool = False) -> tuple[Poller, Tracker]:
        if self._followed is None:
            poller = poller_for(self.record)
            self._followed = poller, poller.track(self.record, is_fresh)
        return self._followed

    def part(self, call: int) -> JobHandle:
        part = JobHandle(self.record, call, self.origin, self.follow())
        part.pulls = self.pulls
        return part

    @property
    def record(self) -> Record:
        return self._followed[1].record if self._followed else self._given

    @property
    def poller(self) -> Poller:
        return self.follow()[0]

    @property
    def tracker(self) -> Tracker:
        return self.follow()[1]

    @property
    def host(self) -> Host:
        return self.poller.host

    @property
    def task(self) -> int | None:
        return None if self.call is None else self.tracker.task_of(self.call)

    def known(self) -> Status:
        with self.poller.lock:
            tracker = self.tracker
            return tracker.status if self.call is None else tracker.call_status(self.call)

    def look(self) -> Status:
        if self.call not in self.tracker.entries:
            with_reconnect(lambda: self.poller.look([self.tracker]))
        return self.known()

    def has_ended(self) -> bool:
        return self.look().has_ended

    def pause_unless_ended(self) -> float | None:
        """Looks once, for a caller that waits by itself, and says when to look again."""
        if self.look().has_ended:
            return None
        raise_if_never_starts([self.tracker])
        waited = time.monotonic() - self.tracker.since
        return max(min(0.02 + waited / 20, 2), self.poller.least_pause(waited))

    def watch(
        self,
        with_log: bool,
        timeout: float | None = None,
        on_loss: OnLoss = None,
        tail: LogTail | None = None,
    ) -> Iterator[Status | bytes]:
        """Yields each change of status and each new piece of the log, and last the final status."""
        tail, before = tail or LogTail(self.host, self.tracker, self.task), None
        for _ in poll(self.poller, [self.tracker], timeout, on_loss, tail if with_log else None):
            status = self.known()
            is_news = status != before and not status.has_ended
            if is_news and not status.breakpoint:
                yield (before := status)
            yield from tail.read(on_loss) if with_log else ()
            if is_news and status.breakpoint:  # After what the job has printed up to there.
                yield (before := status)
            if status.has_ended and (detail := self._escalate(status)):
                tail.reopen()
                yield Status("pending", detail)
            elif status.has_ended:
                yield status
                return

    def _escalate(self, status: Status) -> str | None:
        if not self.record.resources.escalate:
            return None
        from bundler.launch.retrying import escalate

        again = escalate(self.host, self.record, status)
        if again:
            self.poller.track(again[0], is_fresh=True)
        return again[1] if again else None

    def wait(self, timeout: float | None) -> Status:
        if self.call in self.tracker.entries:
            return self.known()
        with until(None if timeout is None else time.monotonic() + timeout):
            *_, last = self.watch(with_log=False, timeout=timeout)
        return cast(Status, last)

    def log(self, follow: bool, last_lines: int | None = None) -> Iterator[bytes]:
        tail = self.log_tail(last_lines)
        if follow:
            return (news for news in self.watch(True, tail=tail) if isinstance(news, bytes))
        return tail.read()

    def log_tail(self, last_lines: int | None) -> LogTail:
        results.require(self.host, self.record, self.record.folder)
        self.begun()
        tail = LogTail(self.host, self.tracker, self.task)
        if last_lines is not None:
            tail.skip_to_last(last_lines)
        return tail

    def begun(self) -> list[int]:
        """The job's tasks that have a folder on the host."""
        if self.record.has_several_folders:
            self.look()
        return sorted(self.tracker.begun) if self.task is None else [self.task]

    def outputs(self, checkpoints: bool) -> Iterator[fetch.Output]:
        tasks = self.begun()
        found = list(outputs.list_outputs(self.host, self.tracker, tasks, self.call, checkpoints))
        if not found:
            results.require(self.host, self.record, self.record.folder)
        return iter(found)

    def outputs_to_pull(
        self, only: str | Sequence[str] = (), exclude: str | Sequence[str] = ()
    ) -> list[fetch.Output]:
        return outputs.wait_for_outputs(lambda: self.outputs(checkpoints=False), only, exclude)

    def pull(
        self, found: Iterable[fetch.Output], folder: Path | None = None, force: bool = False
    ) -> dict[str, Verdict]:
        """By default, each file goes where the job would have written it here."""
        from bundler.transfer.pull import pull

        folder = folder or outputs.default_destination(self.record, Path.cwd())
        return pull(self.host, self.record.id, found, folder, force)

    def written(self) -> list[fetch.Output]:
        """The outputs to tell the user of. It does not wait for those that NFS hides."""
        tasks = self.begun()
        if not self.lists_outputs():
            return []
        found = list(outputs.list_outputs(self.host, self.tracker, tasks, self.call))
        if hidden := [each for each in found if each.file.is_hidden]:
            warn(f"the job has also written {outputs.describe_hidden(hidden)}")
        return found

    def lists_outputs(self) -> bool:
        """With many tasks, listing them would take long."""
        most = _MOST_LISTED_TASKS if self.record.resources.array else 1
        return self.call is not None or len(self.tracker.begun) <= most

    def usage_by_node(self, status: Status) -> list[rundir.Usage]:
        """The first node comes first. The list is empty for a whole job of several tasks."""
        resources = self.record.resources
        if self.task is None and self.record.tasks > 1:
            return []
        first = self.tracker.task_status(self.task or 0).usage
        has_other_nodes = (resources.nodes or 1) > 1 or resources.workers or resources.tasks
        if status.state == "pending" or (first and not has_other_nodes):
            return [first] if first else []
        found = self.read_matching(f"{rundir.USAGE}*").items()
        nodes = {name: rundir.parse(rundir.Usage, data) for name, data in found}
        nodes |= {f"{rundir.USAGE}0": first} if first else {}
        return [nodes[name] for name in sorted(nodes, key=lambda name: (len(name), name))]

    def read_matching(self, pattern: str) -> dict[str, bytes]:
        """Files in the task's folder, by name."""
        folder = self.record.task_file("", self.task or 0).rstrip("/")
        names = [file.path for file in with_reconnect(lambda: self.host.matching(folder, pattern))]
        spans = [Span(f"{folder}/{name}", is_awaited=True) for name in names]
        read = zip(names, with_reconnect(lambda: self.host.read(spans)), strict=True)
        return {name: data for name, data in read if data}

    def view(self) -> rundir.ResultView:
        return results.view_of(self.host, self.tracker, self.call)

    def value(self) -> object:
        """The result of a job that has ended. Raises what the call raised."""
        return results.value_of(self.host, self.tracker, self.call)

    def detach(self) -> None:
        """Tells the job that no terminal is attached, so that it skips breakpoints."""
        with suppress(HostError):
            self.host.put([Upload.of(f"{self.record.folder}/{rundir.DETACHED}", b"")])

    def cancel(self) -> bool:
        """Returns False if it had ended already."""
        if self.look().has_ended:
            return False
        self.cancel_soon()
        for helper in self.helpers:
            helper.cancel()
        if self.call is not None and self.call not in self.tracker.running:
            return True  # It is passed over when its turn comes.
        with suppress(TimeoutError):
            return self.wait(_CANCEL_SECONDS).state == "cancelled"
        return True

    def cancel_soon(self) -> None:
        with_reconnect(self.send_cancel)

    def send_cancel(self) -> None:
        record = self.record
        if self.call is not None:
            name = f"{rundir.CANCELLED_CALLS}/{self.call}"
            self.host.put([Upload.of(record.task_file(name, self.task or 0), b"")])
            return
        # The mark outlasts the scheduler's memory, and stops a runner that has yet to start.
        with suppress(DiskFull):
            self.host.put([Upload.of(f"{record.folder}/{rundir.CANCELLED}", b"")])
        for ticket in () if record.resources.on else record.tickets:
            refusal = self.poller.queue.cancel(SchedulerJobId(ticket, record.id))
            self.poller.hurry()
            if refusal is not None and not self.look().has_ended:
                raise HostError(
                    f"job {self.id} could not be cancelled{quoted(refusal)}",
                    "it is marked, and will stop as soon as it starts; or try again",
                )


def look_at(jobs: Sequence[JobHandle]) -> None:
    """With one question to each cluster, however many the jobs are."""
    for poller in {job.poller for job in jobs}:
        trackers = list({job.tracker: None for job in jobs if job.poller is poller})
        with_reconnect(partial(poller.look, trackers))
