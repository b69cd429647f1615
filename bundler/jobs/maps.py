"""The handle on many calls that were submitted together."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, overload

from bundler.jobs.following.status import Status
from bundler.jobs.following.watching import glances
from bundler.jobs.job import Job

T = TypeVar("T")


class Map(Job[list[T]]):
    """Iterating gives each value in order, as soon as it is there, or raises that call's error."""

    @cached_property
    def jobs(self) -> list[Job[T]]:
        """One for each call, with an outcome of its own."""
        return [self._part(call) for call in range(len(self))]

    def as_completed(self, timeout: float | None = None) -> Iterator[Job[T]]:
        """Each call's job, as it ends in whatever way."""
        return (self.jobs[call] for call in self._endings(timeout))

    def __iter__(self) -> Iterator[T]:
        ended: set[int] = set()
        due = 0
        for call in self._endings(None):
            ended.add(call)
            while due in ended:
                yield self[due]
                due += 1

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> object:
        chosen = range(len(self))[index]
        return (
            [self[n] for n in chosen] if isinstance(chosen, range) else self._part(chosen).result()
        )

    def __len__(self) -> int:
        calls = self._record.work.calls
        return (calls and calls.count) or 0

    def _wait(self, timeout: float | None) -> Status:
        for _ in self._endings(timeout):
            pass
        return super()._wait(timeout)

    def _endings(self, timeout: float | None) -> Iterator[int]:
        tracker, calls = self._tracker, self._record.work.calls
        assert calls
        reported: set[int] = set()
        ended_tasks: set[int] = set()
        entries_seen = 0
        with _progress_bar(self) as bar:
            for _ in glances(self._poller, [tracker], timeout):
                with self._poller.lock:
                    fresh = list(islice(tracker.entries, entries_seen, None))
                    entries_seen += len(fresh)
                    for task in tracker.verdicts.keys() - ended_tasks:
                        ended_tasks.add(task)
                        fresh += calls.of_task(task)
                for call in fresh:
                    if call not in reported:
                        reported.add(call)
                        bar.update()
                        yield call
                if len(reported) == len(self):
                    return


class EmptyMap(Map[T]):
    """Of no calls, for which nothing was submitted."""

    id = ""

    def __init__(self) -> None:
        self._result = ([],)

    def status(self) -> Any:
        return "succeeded"

    def cancel(self) -> bool:
        return False

    def pull(self, to: str | Path | None = None, force: bool = False) -> list[Path]:
        return []

    def retry(self, **resources: Any) -> None:
        """There is nothing to repeat."""

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<Map of no calls>"

    def __reduce__(self) -> Any:
        return EmptyMap, ()

    def _look(self) -> Status:
        return Status("succeeded")

    def _log(self, follow: bool) -> Iterator[bytes]:
        return iter(())

    def _endings(self, timeout: float | None) -> Iterator[int]:
        return iter(())

    def _as_result(self) -> Any:
        return None


def _progress_bar(job: Map[Any]) -> AbstractContextManager[Any]:
    from tqdm import tqdm

    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    name = job._record.entry
    return tqdm(total=len(job), desc=name, unit="call", disable=not is_watched, delay=0.5)
