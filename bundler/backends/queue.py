"""What jobs ask of a scheduler, and how one behind a shell is asked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from bundle_runner.scripts.agent import UNANSWERED
from bundler.backends.scheduler import (
    Limits,
    NodeGroup,
    Question,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.transport.base import Reply, Transport

T = TypeVar("T")


class JobQueue(ABC):
    """A scheduler that is connected to. A service with an API implements this directly."""

    @abstractmethod
    def submit(self, task: Task, receipt: str) -> str:
        """The new job's id. Raises `Unanswered`, or `HostError` if the job was rejected.

        After a lost connection it is called again with the same `receipt`, a path on the host
        where the answer can be kept. That must not queue a second job.
        """

    @abstractmethod
    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        """About all of these at once."""

    @abstractmethod
    def cancel(self, job: SchedulerJobId) -> str | None:
        """None on success, and otherwise what the scheduler said."""

    @abstractmethod
    def find(self, marker: str) -> str | None:
        """The id of the job that was submitted with this `Task.marker`, if there is one."""

    def can_find(self, marker: str) -> bool:
        """If not, a submission that got no answer is not tried again."""
        return True

    def history(self, ids: Sequence[SchedulerJobId]) -> Reports:
        """About jobs that `reports` no longer knows."""
        return None

    def capacity(self) -> list[NodeGroup]:
        """Empty where the scheduler does not say."""
        return []

    def limits(self) -> Limits:
        return Limits()


class CommandQueue(JobQueue):
    """Runs the commands that a `Scheduler` renders, and has it parse their replies."""

    def __init__(self, scheduler: Scheduler, host: Transport) -> None:
        self._scheduler, self._host = scheduler, host

    def submit(self, task: Task, receipt: str) -> str:
        reply = self._host.run(replace(self._scheduler.plan(task).submit, receipt=receipt))
        return self._scheduler.submitted(answered(reply))

    def reports(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return self._ask(self._scheduler.ask_queue(ids))

    def cancel(self, job: SchedulerJobId) -> str | None:
        reply = self._host.run(self._scheduler.cancel(job))
        return reply.output if reply.status else None

    def find(self, marker: str) -> str | None:
        return self._ask(self._scheduler.ask_marked(marker))

    def can_find(self, marker: str) -> bool:
        return self._scheduler.ask_marked(marker) is not None

    def history(self, ids: Sequence[SchedulerJobId]) -> Reports:
        return self._ask(self._scheduler.ask_history(ids))

    def capacity(self) -> list[NodeGroup]:
        return self._ask(self._scheduler.ask_capacity()) or []

    def limits(self) -> Limits:
        return self._ask(self._scheduler.ask_limits()) or Limits()

    def _ask(self, question: Question[T] | None) -> T | None:
        return question.parse(self._host.run(question.command)) if question else None


def answered(reply: Reply) -> Reply:
    """Raises if a submission was cut off before the scheduler replied."""
    if reply.status == UNANSWERED:
        raise Unanswered(f"the submission was cut short: {reply.output}", "ship it again")
    return reply
