"""Queues some points of a sweep again, with the code that they had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Order
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work
from bundler.jobs.stored_bundle import StoredContents
from bundler.jobs.sweep_records import all_sweeps
from bundler.launch.request import Orders, Progress
from bundler.launch.retrying import job_to_repeat, mention_changed_code
from bundler.launch.steps import submit
from bundler.launch.variables import refuse_secret_settings
from bundler.transfer.fetch import read_whole


def retry_points(
    points: Sequence[JobHandle], resources: Resources, progress: Progress, name: str
) -> JobHandle:
    """The points are calls of one job. They become a new job, so the others may still be going."""
    record, host = points[0].record, points[0].host
    calls, stored = [point.call or 0 for point in points], StoredContents.of(host, record)
    _refuse_replaced_inputs(record.work, calls, record.address.name)
    mention_changed_code(stored, progress, name)
    job, work = job_to_repeat(stored, resources), record.work
    refuse_secret_settings(resources.env, job.site.project)
    numbers = {call: number for number, call in enumerate(calls)}
    work = replace(
        work,
        calls=rundir.Calls(len(calls)),
        homes=tuple(work.homes[call] for call in calls),
        point_names=tuple(map(record.point_name, calls)),
        point_commands=tuple(work.point_commands[call] for call in calls if work.point_commands),
        after_points=tuple(
            point if point.for_task is None else replace(point, for_task=numbers[point.for_task])
            for point in work.after_points
            if point.for_task is None or point.for_task in numbers
        ),
    )
    inboxes = (read_whole(host, f"{record.folder}/{rundir.INBOXES}/{call}") for call in calls)
    orders = Orders([_renumbered(inbox, number) for number, inbox in enumerate(inboxes)])
    table = read_whole(host, f"{record.folder}/{rundir.left_out_file(record.bundle)}")
    inputs = replace(job.inputs, orders=orders, guard_table=table)
    return submit(replace(job, contents=stored.copied(), work=work, inputs=inputs), progress)


def _refuse_replaced_inputs(work: Work, calls: Sequence[int], cluster: str) -> None:
    sweeps = [each for each in all_sweeps() if each.cluster == cluster]
    replaced = {f for s in sweeps for f in s.earlier} - {f for s in sweeps for f in s.folders}
    for point in work.after_points:
        if point.home in replaced and point.for_task in (None, *calls) and not point.is_resumed:
            raise BundleError(
                f"it follows a run of {point.name} that a later one has replaced",
                "`bundle sweep` runs it on the later one",
            )


def _renumbered(inbox: bytes, call: int) -> bytes:
    """The inbox of a point's task holds its one order."""
    line, _, rest = inbox.partition(b"\n")
    order = rundir.parse(Order, line)
    return replace(order, call=call).line() + rest[: order.function_size + order.size]
