"""What jobs ask of a scheduler, and how one behind a shell is asked."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from bundle_runner.errors import HostError
from bundle_runner.scripts.agent import UNANSWERED
from bundler.backends.scheduler import (
    Limits,
    NodeGroup,
    Question,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.config.resources import Resources
from bundler.transport.base import Command, Reply, Transport, seconds_left

T = TypeVar("T")

NO_ACCOUNTING = Report("unknown", "it has left the queue, and accounting does not answer")
_LONGEST_QUERY = 60.0
_LONGEST_ACCOUNTING_QUERY = 10.0


class JobQueue(ABC):
    """A scheduler that is connected to. A service with an API implements this directly."""

    # Whether `submit` sends a request to the host, so that held writes arrive before it.
    submits_through_host = False

    @abstractmethod
    def submit(self, task: Task, receipt: str) -> str:
        """The new job's id. Raises `Unanswered`, or `HostError` if the job was rejected.

        After a lost connection it is called again with the same `receipt`, a path on the host
        where the answer can be kept. That must not queue a second job.
        """

    @abstractmethod
    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        """Asks about all of these jobs in one query."""

    @abstractmethod
    def cancel(self, job: SchedulerJobId) -> str | None:
        """Returns None on success, and otherwise what the scheduler said."""

    @abstractmethod
    def find(self, marker: str) -> str | None:
        """The id of the job that was submitted with this `Task.marker`, if there is one."""

    def can_find(self, marker: str) -> bool:
        """Whether `find` works. If not, a submission that got no answer is not tried again."""
        return True

    def history(self, ids: Sequence[SchedulerJobId]) -> Reports:
        """Asks about jobs that `reports` no longer knows."""
        return None

    def capacity(self) -> list[NodeGroup]:
        """The result is empty where the scheduler does not say."""
        return []

    def limits(self) -> Limits:
        return Limits()

    def rejection_of(self, task: Task) -> HostError | None:
        """The error that submitting this would give now, where the scheduler can be asked."""
        return None

    def longest_time(self, resources: Resources) -> float | None:
        """Seconds that the user's limits surely allow such a job, or None if that is unknown."""
        return None

    def for_job(self, resources: Resources) -> JobQueue:
        """The queue that such a job goes to, where its options can name another."""
        return self


class CommandQueue(JobQueue):
    """Runs the commands that a `Scheduler` renders, and has it parse their replies."""

    submits_through_host = True

    def __init__(self, scheduler: Scheduler, host: Transport) -> None:
        self._scheduler, self._host = scheduler, host

    def submit(self, task: Task, receipt: str) -> str:
        reply = self._host.run(replace(self._scheduler.plan(task).submit, receipt=receipt))
        return self._scheduler.submitted(answered(reply))

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return self._ask(self._scheduler.ask_queue(ids))

    def cancel(self, job: SchedulerJobId) -> str | None:
        if self._scheduler.capabilities.id_label:  # Such ids are used again, for others' jobs.
            reports = self.reports([job])
            if reports is None:
                return f"{self._scheduler.capabilities.title} does not answer"
            if not any(key == job.id or key.startswith(f"{job.id}_") for key in reports):
                return None
        reply = self._host.run(replace(self._scheduler.cancel(job), seconds=_LONGEST_QUERY))
        return reply.output if reply.status else None

    def find(self, marker: str) -> str | None:
        return self._ask(self._scheduler.ask_marked(marker))

    def can_find(self, marker: str) -> bool:
        return self._scheduler.ask_marked(marker) is not None

    def history(self, ids: Sequence[SchedulerJobId]) -> Reports:
        question = self._scheduler.ask_history(ids)
        if question is None:
            return None
        reply = self._run(question.command, _LONGEST_ACCOUNTING_QUERY)
        if reply.status == UNANSWERED:
            return {each.id: NO_ACCOUNTING for each in ids}
        return question.parse(reply)

    def capacity(self) -> list[NodeGroup]:
        return self._ask(self._scheduler.ask_capacity()) or []

    def limits(self) -> Limits:
        return self._ask(self._scheduler.ask_limits()) or Limits()

    def rejection_of(self, task: Task) -> HostError | None:
        return self._ask(self._scheduler.ask_acceptance(task))

    def longest_time(self, resources: Resources) -> float | None:
        return self._ask(self._scheduler.ask_longest_time(resources), _LONGEST_ACCOUNTING_QUERY)

    def for_job(self, resources: Resources) -> JobQueue:
        other = copy.copy(self)
        other._scheduler = self._scheduler.for_job(resources)  # noqa: SLF001 (of our own class)
        return other

    def _ask(self, question: Question[T] | None, longest: float = _LONGEST_QUERY) -> T | None:
        if question is None:
            return None
        reply = self._run(question.command, longest)
        return None if reply.status == UNANSWERED else question.parse(reply)

    def _run(self, command: Command, longest: float) -> Reply:
        return self._host.run(replace(command, seconds=min(longest, seconds_left())))


def answered(reply: Reply) -> Reply:
    """Raises if a submission was cut off before the scheduler replied."""
    if reply.status == UNANSWERED:
        raise Unanswered(f"the submission was cut short: {reply.output}", "ship it again")
    return reply
