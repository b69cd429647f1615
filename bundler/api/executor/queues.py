"""The calls that no worker has yet, in a queue for each set of resources."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bundler.api.executor.futures import PendingCall
from bundler.config.resources import Resources
from bundler.jobs.tracking.endings import job_error
from bundler.jobs.tracking.watching import never_starts_error


@dataclass(eq=False)
class CallQueue:
    resources: Resources
    pending: deque[PendingCall] = field(default_factory=deque)
    failed_starts: int = 0  # Workers in a row that ended without making a call.

    def drop(self, why: Callable[[PendingCall], BaseException | None]) -> None:
        for item in [self.pending.popleft() for _ in range(len(self.pending))]:
            if error := why(item):
                item.fail(error)
            else:
                self.pending.append(item)


class Queues:
    """Any thread may add an arrival. All else is the dispatcher's."""

    def __init__(self, usual: Resources) -> None:
        self.arrivals: deque[PendingCall] = deque()
        self.usual = CallQueue(usual)
        self._queues = [self.usual]

    def __iter__(self) -> Iterator[CallQueue]:
        return iter(self._queues)

    def waiting(self) -> list[PendingCall]:
        queued = (item for queue in self._queues for item in queue.pending.copy())
        return [*self.arrivals.copy(), *queued]

    def is_empty(self) -> bool:
        return not self.arrivals and not any(queue.pending for queue in self._queues)

    def queue_for(self, resources: Resources) -> CallQueue:
        for queue in self._queues:
            if queue.resources is resources or queue.resources == resources:
                return queue
        self._queues.append(CallQueue(resources))
        return self._queues[-1]

    def admit(self, is_unwanted: Callable[[PendingCall], bool]) -> None:
        """An arrival joins its queue once the jobs that it waits for have ended."""
        for _ in range(len(self.arrivals)):
            item = self.arrivals[0]
            jobs = [] if is_unwanted(item) else [*item.inputs, *item.after]
            going = next((job for job in jobs if not job.look().has_ended), None)
            if going and (error := never_starts_error(going.tracker)):
                item.fail(error)
            elif going:
                self.arrivals.append(item)
            elif failed := [j for j in item.inputs if jobs and j.known().state != "succeeded"]:
                item.fail(job_error(failed[0].id, failed[0].known()))
            else:
                self.queue_for(item.resources).pending.append(item)
            self.arrivals.popleft()
