"""Chooses how a decorated function's call is submitted: split, held for a batch, or alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bundler.api.batches import OPEN_BATCH
from bundler.api.calls import Function, check_fit, submit_call
from bundler.jobs.job import Job
from bundler.launch.options import Options


def route_call(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    options: Options,
    may_defer: bool = True,
) -> Job[Any]:
    check_fit(function, args, kwargs)
    if options.get("parallel"):
        from bundler.api.parallel import submit_split

        return submit_split(function, args, kwargs, options)
    if may_defer and (batch := OPEN_BATCH.get()):
        return batch.add(function, {**dict(enumerate(args)), **kwargs}, options)
    return submit_call(function, args, kwargs, options)
