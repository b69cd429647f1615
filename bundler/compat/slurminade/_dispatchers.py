"""What a dispatcher is, those that make no job, and the process's choice among them."""

from __future__ import annotations

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Options = dict[str, Any]


class _Options(Options):
    """As a dispatcher of the user's own expects them."""

    def as_dict(self) -> Options:
        return dict(self)


class TooManyDispatchesError(RuntimeError):
    pass


@dataclass
class FunctionCall:
    func_id: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def function(self) -> Callable[..., Any]:
        return STATE.functions[self.func_id]

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass
class JobReference:
    job_id: int | None = None
    exit_code: int | None = None
    mode: str | None = None  # sbatch or srun, for a job.

    def get_job_id(self) -> int | None:
        return self.job_id

    def get_exit_code(self) -> int | None:
        return self.exit_code

    def get_info(self) -> dict[str, Any]:
        return {**vars(self), "on_slurm": True} if self.mode else {"on_slurm": False}


class Dispatcher(ABC):
    @abstractmethod
    def _dispatch(
        self,
        funcs: Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference: ...

    @abstractmethod
    def srun(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference: ...

    @abstractmethod
    def sbatch(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference: ...

    def __call__(
        self,
        funcs: FunctionCall | Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference:
        calls = [funcs] if isinstance(funcs, FunctionCall) else list(funcs)
        return self._dispatch(calls, _Options(options), entry_point, block)

    def is_sequential(self) -> bool:
        return False

    def join(self) -> None:
        if not self.is_sequential():
            raise NotImplementedError("this dispatcher does not implement join")


class DirectCallDispatcher(Dispatcher):
    """Calls each function in this process."""

    def _dispatch(
        self,
        funcs: Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference:
        STATE.count_dispatch()
        for call in funcs:
            call.function(*call.args, **call.kwargs)
        return JobReference()

    def srun(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        STATE.count_dispatch()
        subprocess.run(command, shell=True, check=True)
        return JobReference()

    sbatch = srun

    def is_sequential(self) -> bool:
        return True


class TestDispatcher(DirectCallDispatcher):
    """Records what it is given, and runs nothing."""

    __test__ = False

    def __init__(self) -> None:
        self.calls: list[list[FunctionCall]] = []
        self.sruns: list[str] = []
        self.sbatches: list[str] = []

    def _dispatch(
        self,
        funcs: Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference:
        return self._record(self.calls, list(funcs))

    def srun(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self._record(self.sruns, command)

    def sbatch(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self._record(self.sbatches, command)

    def _record(self, records: list[Any], item: object) -> JobReference:
        STATE.count_dispatch()
        records.append(item)
        return JobReference()


@dataclass
class State:
    """slurminade's API is global to the process."""

    dispatcher: Dispatcher | None = None
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    setups: list[Callable[[], object]] = field(default_factory=list)
    defaults: Options = field(default_factory=dict)
    reads_default_files: bool = True
    limit: int | None = 100
    dispatched: int = 0
    warns_of_flushes: bool = True

    def count_dispatch(self) -> None:
        if self.limit and self.dispatched >= self.limit:
            message = f"Exceeded the dispatch limit of {self.limit} calls: see set_dispatch_limit"
            raise TooManyDispatchesError(message)
        self.dispatched += 1


STATE = State()


def set_dispatcher(dispatcher: Dispatcher) -> None:
    STATE.dispatcher = dispatcher
