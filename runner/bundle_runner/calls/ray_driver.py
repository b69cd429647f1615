"""Lets code that was written for a Ray of its own run unchanged on the job's."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from bundle_runner.calls.import_hook import after_import
from bundle_runner.context import RAY_POOL_VARIABLE

# Ray refuses these when it joins a running cluster. The allocation has already decided them.
_IGNORED_OPTIONS = (
    *("num_cpus", "num_gpus", "object_store_memory", "resources", "labels", "_memory"),
    *("_system_config", "_temp_dir", "_node_ip_address", "_node_name", "_plasma_directory"),
)


def prepare_for_function() -> None:
    """In the process that calls a function. One that never imports Ray pays nothing."""
    after_import("ray", _initialise)
    if os.environ.pop(RAY_POOL_VARIABLE, None):
        import multiprocessing

        multiprocessing.Pool = _ray_pool


def _initialise() -> None:
    from bundle_runner.calls.ray_session import connect_on_demand

    redirect_ray_init()
    connect_on_demand(sys.modules["ray"])


def _ray_pool(processes: int | None = None, *args: Any, **options: Any) -> Any:
    from ray.util.multiprocessing import Pool

    # Python's own pool may have more processes than there are CPUs, and Ray's refuses to.
    cpus = int(connected().cluster_resources().get("CPU", 1))
    return Pool(processes and min(processes, cpus), *args, **options)


def redirect_ray_init() -> None:
    import ray

    original = ray.init

    @functools.wraps(original)
    def init(address: str | None = None, **options: Any) -> Any:
        if address not in (None, "auto", "local"):
            return original(address, **options)
        ignored = [name for name in _IGNORED_OPTIONS if options.pop(name, None) is not None]
        if ignored:
            print(
                f"note: ray.init() joins the job's Ray, so it ignores {', '.join(ignored)}",
                file=sys.stderr,
            )
        options.setdefault("logging_level", "warning")
        return original(os.environ["RAY_ADDRESS"], **options)

    ray.init = init


def connected() -> Any:
    """The `ray` module, joined to the job's cluster."""
    import ray

    if not ray.is_initialized():
        ray.init(os.environ["RAY_ADDRESS"], logging_level="warning")
    return ray


def callable_form(function: Any) -> Any:
    """A `@ray.remote` function cannot be called, only submitted."""
    ray = sys.modules.get("ray")
    if ray and isinstance(function, ray.remote_function.RemoteFunction):
        return lambda *args, **kwargs: ray.get(function.remote(*args, **kwargs))
    return function


def original_exception(error: BaseException) -> BaseException:
    """What a task raised, without the class that Ray makes up to carry it."""
    ray = sys.modules.get("ray")
    while ray and isinstance(error, ray.exceptions.RayTaskError) and error.cause is not None:
        error = error.cause
    return error
