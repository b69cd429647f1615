"""The calls that no worker has yet, in a line for each set of resources."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bundler.api.executor.futures import PendingCall
from bundler.config.resources import Resources
from bundler.jobs.tracking.endings import job_error


@dataclass(eq=False)
class Line:
    resources: Resources
    errands: deque[PendingCall] = field(default_factory=deque)
    barren: int = 0  # Workers in a row that ended without making a call.

    def drop(self, why: Callable[[PendingCall], BaseException | None]) -> None:
        for errand in [self.errands.popleft() for _ in range(len(self.errands))]:
            if error := why(errand):
                errand.fail(error)
            else:
                self.errands.append(errand)


class Queues:
    """Any thread may add an arrival. All else is the dispatcher's."""

    def __init__(self, usual: Resources) -> None:
        self.arrivals: deque[PendingCall] = deque()
        self.usual = Line(usual)
        self._lines = [self.usual]

    def __iter__(self) -> Iterator[Line]:
        return iter(self._lines)

    def waiting(self) -> list[PendingCall]:
        lined_up = (errand for line in self._lines for errand in line.errands.copy())
        return [*self.arrivals.copy(), *lined_up]

    def is_empty(self) -> bool:
        return not self.arrivals and not any(line.errands for line in self._lines)

    def line_for(self, resources: Resources) -> Line:
        for line in self._lines:
            if line.resources is resources or line.resources == resources:
                return line
        self._lines.append(Line(resources))
        return self._lines[-1]

    def admit(self, is_unwanted: Callable[[PendingCall], bool]) -> None:
        """An arrival joins its line once the jobs that it waits for have ended."""
        for _ in range(len(self.arrivals)):
            errand = self.arrivals[0]
            jobs = [] if is_unwanted(errand) else [*errand.inputs, *errand.after]
            if not all(job.look().has_ended for job in jobs):
                self.arrivals.append(errand)
            elif failed := [j for j in errand.inputs if jobs and j.known().state != "succeeded"]:
                errand.fail(job_error(failed[0].id, failed[0].known()))
            else:
                self.line_for(errand.resources).errands.append(errand)
            self.arrivals.popleft()
