"""Chooses how a decorated function's call is submitted: split, held for a batch, or alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loops import Split
from bundler.api.batches import OPEN_BATCH
from bundler.api.calls import Function, check_fit, submit_call, submit_map
from bundler.api.options import merged
from bundler.config.options import check_count
from bundler.jobs.job import Job, handle_of
from bundler.launch.options import Options, read_request
from bundler.parallel.main_loop import loop_to_split


def route_call(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    options: Options,
    may_defer: bool = True,
) -> Job[Any]:
    check_fit(function, args, kwargs)
    if options.get("parallel"):
        return submit_split(function, args, kwargs, options)
    if may_defer and (batch := OPEN_BATCH.get()):
        return batch.add(function, {**dict(enumerate(args)), **kwargs}, options)
    return submit_call(function, args, kwargs, options)


def submit_split(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object], options: Options
) -> Job[Any]:
    how, options = options["parallel"], {**options, "parallel": False}
    if how is not True and how != "gpu":
        check_count('parallel, if it is not True or "gpu",', how)
    request = read_request(options, "parallel")
    if how == "gpu" and not request.resources.gpus:
        raise BundleError('parallel="gpu" needs GPUs', "add gpus=N")
    loop = loop_to_split(function, args, kwargs, request.site.project)
    if loop is None:
        return submit_call(function, args, kwargs, options)
    given = (tuple(args), dict(kwargs))
    if how is True or how == "gpu":
        split = Split(function, loop, "gpu" if how == "gpu" else "cpu", given)
        return submit_call(split, (), {}, {**options, "ray": True})
    # Every job must see the items of a set in the same order.
    options = merged({"env": {"PYTHONHASHSEED": "0"}}, options)
    shares = submit_map(
        Split(function, loop, "share", given), (range(how), [how] * how), {}, options
    )
    job = submit_call(Split(function, loop, "merge", given), (shares,), {}, options)
    handle_of(job).helpers = (handle_of(shares),)
    return job
