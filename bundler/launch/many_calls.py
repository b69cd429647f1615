"""Submits calls that are all known beforehand, as one job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Order
from bundler.config.options import check_count
from bundler.jobs.job import Map
from bundler.launch.history import HISTORY
from bundler.launch.options import Options
from bundler.launch.progress import Progress
from bundler.launch.request import Orders, Request
from bundler.serialize import Pieces


def submit_orders(
    request: Request, options: Options, orders: Sequence[bytes], progress: Progress | None = None
) -> Map[Any]:
    """Submits calls that are all known beforehand, as one job."""
    per_job, throttle = options.get("calls_per_job"), options.get("throttle")
    check_count("calls_per_job", per_job)
    check_count("throttle", throttle)
    if request.site.backend.scheduler.capabilities.shares_nodes:
        request = replace(request, given=replace(request.given, nodes=request.asked.nodes or 1))
    work = replace(request.work, calls=rundir.Calls(len(orders), per_job or 1), throttle=throttle)
    request = replace(request, work=work, orders=Orders(orders, not (per_job or work.homes)))
    return cast(Map[Any], HISTORY.launch(request, progress))


def order_of(order: Order, function: Pieces | None, arguments: Pieces) -> bytes:
    function_size, size = (sum(map(len, pieces or ())) for pieces in (function, arguments))
    line = replace(order, function_size=function_size, size=size).line()
    return b"".join([line, *(function or ()), *arguments])
