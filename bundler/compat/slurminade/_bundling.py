"""Holds calls back, and hands those of equal options on together."""

from __future__ import annotations

import atexit
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bundle_runner.errors import warn
from bundler.compat.slurminade._dispatchers import (
    STATE,
    Dispatcher,
    FunctionCall,
    JobReference,
    Options,
    set_dispatcher,
)
from bundler.compat.slurminade._functions import SlurmFunction, dispatch_call
from bundler.compat.slurminade._jobs import get_dispatcher

_Held = list[tuple[Options, Path, list[FunctionCall]]]


class JobBundling(Dispatcher):
    def __init__(self, max_size: int) -> None:
        self._held: _Held = []
        if max_size < 1:
            raise ValueError("max_size must be 1 or more")
        self.max_size, self.subdispatcher = max_size, get_dispatcher()
        self._jobs: list[JobReference] = []
        self._flushes = 0
        atexit.register(_give_up, self._held)

    def __del__(self) -> None:
        if self._held:
            self._hand_on()

    def flush(self) -> list[JobReference]:
        self._flushes += bool(self._held)
        if self._held and self._flushes == 2 and STATE.warns_of_flushes:
            warn("a batch is flushed again: is that call inside a loop?")
        return self._hand_on()

    def add(self, func: SlurmFunction, *args: Any, **kwargs: Any) -> None:
        dispatch_call(func, self, args, kwargs, block=False)

    def get_all_jobs(self) -> list[JobReference]:
        return list(self._jobs)

    def get_all_job_ids(self) -> list[int]:
        return [number for job in self._jobs if (number := job.get_job_id()) is not None]

    def _dispatch(
        self,
        funcs: Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference:
        if block:
            return self.subdispatcher(funcs, options, entry_point, True)
        if not any(held == options for held, *_ in self._held):
            self._held.append((options, entry_point, []))
        next(calls for held, _, calls in self._held if held == options).extend(funcs)
        return JobReference()

    def srun(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self.subdispatcher.srun(command, conf, simple_slurm_kwargs)

    def sbatch(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self.subdispatcher.sbatch(command, conf, simple_slurm_kwargs)

    def join(self) -> None:
        self._hand_on()
        self.subdispatcher.join()

    def is_sequential(self) -> bool:
        return self.subdispatcher.is_sequential()

    def __enter__(self) -> JobBundling:
        self.subdispatcher = get_dispatcher()
        set_dispatcher(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        set_dispatcher(self.subdispatcher)
        if kind is None:
            self._hand_on()
        self._held.clear()

    def _hand_on(self) -> list[JobReference]:
        held, first = self._held.copy(), len(self._jobs)
        self._held.clear()
        for options, entry_point, calls in held:
            for start in range(0, len(calls), self.max_size):
                part = calls[start : start + self.max_size]
                self._jobs.append(self.subdispatcher(part, options, entry_point))
        return self._jobs[first:]


def _give_up(held: _Held) -> None:
    """Python that is ending starts no more threads, and submitting needs them."""
    if count := sum(len(calls) for *_, calls in held):
        warn(f"a batch still held {count} of its calls at exit: call flush(), or use `with`")
    held.clear()


Batch = JobBundling
