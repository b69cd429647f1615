"""`parallel=`: one call, whose main loop is split over Ray or over jobs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError, warn
from bundle_runner.wrappers.loops import Split
from bundler.api.calls import Function, submit_call, submit_map
from bundler.api.options import check_count, merged
from bundler.jobs.job import Job, handle_of
from bundler.jobs.launch import Destination, Options
from bundler.scan.loops import Entangled, find_main_loop


def submit_split(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object], options: Options
) -> Job[Any]:
    how, options = options["parallel"], {**options, "parallel": False}
    if how is not True and how != "gpu":
        check_count('parallel, if it is not True or "gpu",', how)
    request = Destination.of(options, "parallel").request
    if how == "gpu" and not request.cluster.complete(request.resources).gpus:
        raise BundleError('parallel="gpu" needs GPUs', "add gpus=N")
    raw: Any = function.__wrapped__ if isinstance(function, Decorated) else function
    owner = [raw.__self__] if inspect.ismethod(raw) else []
    raw = getattr(raw, "__func__", raw)
    try:
        if not inspect.isfunction(raw):
            raise Entangled(0, "it is not a plain function")
        bound = inspect.signature(raw, follow_wrapped=False).bind(*owner, *args, **kwargs)
        bound.apply_defaults()
        loop = find_main_loop(raw, bound.arguments)
    except Entangled as reason:
        file = getattr(getattr(inspect.unwrap(raw), "__code__", None), "co_filename", "?")
        where = f"{request.project.show(file)}:{reason.line}"  # type: ignore[arg-type]
        warn(f"{where}: {function.__qualname__} runs serially, as {reason.reason}")
        return submit_call(function, args, kwargs, options, may_defer=False)
    given = (tuple(args), dict(kwargs))
    if how is True or how == "gpu":
        split = Split(function, loop, "gpu" if how == "gpu" else "cpu", given)
        return submit_call(split, (), {}, {**options, "ray": True}, may_defer=False)
    # Every job must meet the items of a set in the same order.
    options = merged({"env": {"PYTHONHASHSEED": "0"}}, options)
    shares = submit_map(
        Split(function, loop, "share", given), (range(how), [how] * how), {}, options
    )
    job = submit_call(
        Split(function, loop, "merge", given), (shares,), {}, options, may_defer=False
    )
    handle_of(job).helpers = (handle_of(shares),)
    return job
