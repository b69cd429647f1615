"""The decorator, and the module's other functions."""

from __future__ import annotations

import inspect
import shlex
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError, warn
from bundler.compat import _is_in_job
from bundler.compat.slurminade._dispatchers import (
    STATE,
    Dispatcher,
    FunctionCall,
    JobReference,
    Options,
)
from bundler.compat.slurminade._jobs import get_dispatcher


class SlurmFunction(Decorated):
    def __init__(self, special_slurm_opts: Mapping[str, Any], func: Callable[..., Any]) -> None:
        super().__init__(func)
        self.special_slurm_opts, self.func = dict(special_slurm_opts), func
        self.func_id = f"{func.__code__.co_filename}:{func.__qualname__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    run_locally = __call__

    def distribute(self, *args: Any, **kwargs: Any) -> JobReference:
        return dispatch_call(self, None, args, kwargs, block=False)

    def distribute_and_wait(self, *args: Any, **kwargs: Any) -> JobReference:
        return dispatch_call(self, None, args, kwargs, block=True)

    def with_options(self, **kwargs: Any) -> SlurmFunction:
        twin = SlurmFunction({**self.special_slurm_opts, **kwargs}, self.func)
        twin._named = getattr(self, "_named", self)
        return twin

    def update_options(self, conf: Mapping[str, Any]) -> None:
        self.special_slurm_opts.update(conf)

    def wait_for(
        self, job_ids: JobReference | Iterable[JobReference], method: str = "afterany"
    ) -> SlurmFunction:
        ids = [
            job.get_job_id()
            for job in ([job_ids] if isinstance(job_ids, JobReference) else job_ids)
        ]
        if get_dispatcher().is_sequential():
            return self
        if not ids or None in ids:
            raise RuntimeError(
                "there is no job id to wait for: in a batch, wait for what flush() returns"
            )
        earlier = self.special_slurm_opts.get("dependency")
        waits = (
            [f"{k}:{v}" for k, v in earlier.items()] if isinstance(earlier, Mapping) else [earlier]
        )
        waits.append(method if method == "singleton" else ":".join(map(str, [method, *ids])))
        return self.with_options(dependency=",".join(filter(None, waits)))

    def _reduce_by_value(self) -> Any:
        return SlurmFunction, ({}, self.func)

    def __str__(self) -> str:
        return self.func.__name__

    _named: SlurmFunction  # What the function's name is bound to, if that is not this.


def dispatch_call(
    function: SlurmFunction,
    dispatcher: Dispatcher | None,
    args: tuple[Any, ...],
    kwargs: Options,
    block: bool,
) -> JobReference:
    inspect.signature(function.func).bind(*args, **kwargs)
    if _is_in_job():
        raise RuntimeError('a job cannot distribute: move this under `if __name__ == "__main__":`')
    STATE.functions[function.func_id] = getattr(function, "_named", function)
    call = FunctionCall(function.func_id, args, kwargs)
    options, file = dict(function.special_slurm_opts), Path(function.func.__code__.co_filename)
    return (dispatcher or get_dispatcher())([call], options, file, block)


def slurmify(f: Callable[..., Any] | None = None, **args: Any) -> Any:
    return SlurmFunction(args, f) if f else lambda func: SlurmFunction(args, func)


@slurmify
def shell(cmd: str | Sequence[str]) -> None:
    subprocess.run(_line(cmd), check=True, shell=True)


def node_setup(func: Callable[[], Any]) -> Callable[[], Any]:
    """It is called once in each job, before that job's calls."""
    if inspect.signature(func).parameters:
        raise ValueError("The node setup function must not have any arguments.")
    STATE.setups.append(func)
    return func


def srun(
    command: str | Sequence[str],
    conf: Options | None = None,
    simple_slurm_kwargs: Options | None = None,
) -> JobReference:
    return get_dispatcher().srun(_line(command), conf or {}, simple_slurm_kwargs)


def sbatch(
    command: str | Sequence[str],
    conf: Options | None = None,
    simple_slurm_kwargs: Options | None = None,
) -> JobReference:
    return get_dispatcher().sbatch(_line(command), conf or {}, simple_slurm_kwargs)


def join() -> None:
    get_dispatcher().join()


def update_default_configuration(conf: Options | None = None, **kwargs: Any) -> None:
    STATE.defaults.update(conf or {}, **kwargs)


def set_default_configuration(conf: Options | None = None, **kwargs: Any) -> None:
    STATE.defaults, STATE.reads_default_files = {**(conf or {}), **kwargs}, False


def set_dispatch_limit(n: int | None) -> None:
    STATE.limit, STATE.dispatched = n, 0


def disable_warning_on_repeated_flushes() -> None:
    STATE.warns_of_flushes = False


def set_entry_point(entry_point: str | Path) -> None:
    if not _is_in_job():
        warn("set_entry_point does nothing: each function's own code travels")


def allow_recursive_distribution() -> None:
    raise BundleError(
        "a job cannot submit jobs: it has only its own bundle",
        "submit every step from the script, and order them with wait_for or join",
    )


def _line(command: str | Sequence[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)
