"""Submits calls that are all known beforehand, as one job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Order
from bundler.archive.reader import BundleFile
from bundler.config.options import check_count
from bundler.jobs.history import HISTORY
from bundler.jobs.job import Map
from bundler.jobs.launch import Destination, Options
from bundler.jobs.submitting.submit import backend_of
from bundler.jobs.work import ManyCalls
from bundler.serialize import Pieces


def submit_orders(
    destination: Destination,
    options: Options,
    orders: Sequence[bytes],
    build: Callable[[Destination], BundleFile],
    homes: tuple[str, ...] = (),
) -> Map[Any]:
    per_job, throttle = options.get("calls_per_job"), options.get("throttle")
    check_count("calls_per_job", per_job)
    check_count("throttle", throttle)
    request = destination.request
    resources = request.resources
    if backend_of(request).scheduler.capabilities.shares_nodes:
        resources = replace(resources, nodes=resources.nodes or 1)
    work = ManyCalls(rundir.Calls(len(orders), per_job or 1), throttle, homes)
    destination = destination.asking(
        resources=resources, work=work, orders=orders, may_repack=not (per_job or homes)
    )
    return cast(Map[Any], HISTORY.submit(destination, lambda to: to.build_and_send(build)))


def order_of(order: Order, function: Pieces | None, arguments: Pieces) -> bytes:
    function_size, size = (sum(map(len, pieces or ())) for pieces in (function, arguments))
    line = replace(order, function_size=function_size, size=size).line()
    return b"".join([line, *(function or ()), *arguments])
