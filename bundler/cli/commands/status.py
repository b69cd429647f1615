from __future__ import annotations

import shlex
from collections.abc import Iterator

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import Stacks
from bundler.cli import console
from bundler.cli.job_lists import describe_commit, job_from
from bundler.cli.job_views import (
    advice,
    describe_failed_calls,
    describe_nodes,
    describe_phases,
    report_job,
    seconds_left,
)
from bundler.config.resources import as_flags
from bundler.config.units import printable, show_duration
from bundler.jobs.stacks import stacks_of
from bundler.jobs.status import job_error
from bundler.project.variables import describe_variables
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@click.option("--stack", is_flag=True, help="Also show where each Python process of the job is.")
@console.json_flag
def status(job_id: str | None, cluster: str | None, stack: bool, as_json: bool) -> None:
    """Show a job's state. JOB is any unique start of an id; or a sweep's file; with none, the last.

    \b
    Example:
      bundle status 3fa8
    """
    if sweep := find_sweep(job_id, cluster):
        from bundler.cli.sweep_views import show_status

        if stack:
            raise BundleError("--stack is for one job", "`bundle jobs` lists the sweep's jobs")
        show_status(sweep, as_json)
        return
    job = job_from(job_id, cluster)
    record = job.record
    found = job.look()
    has_failed = found.has_ended and found.state != "succeeded"
    flags, left = as_flags(record.resources), seconds_left(job, found)
    nodes, stacks = job.usage_by_node(found), stacks_of(job, found) if stack else []
    used = describe_nodes(nodes, found)
    rows = {
        "job": f"{job.id} ({job.entry} on {record.address.name})",
        "state": found.state,
        "detail": job_error(job.id, found).message.partition("\n")[0]
        if has_failed
        else found.detail,
        "name": record.resources.name or "",
        "arguments": ", ".join(f"{name}={text}" for name, text in record.arguments.items()),
        "asked for": shlex.join(
            w for name, words in flags.items() if name not in ("name", "env") for w in words
        ),
        "variables": describe_variables(record.resources.env),
        "bundle": record.bundle,
        "commit": describe_commit(record),
        "granted": found.granted,
        "time left": "" if left is None else show_duration(left),
        "took": describe_phases(found),
        "used": "".join(used[:1]),
        **{" " * number: line for number, line in enumerate(used[1:], 1)},
        "next time": advice(job, found, nodes),
        "folder": record.folder,
    }
    table = console.table([(name.strip(), text) for name, text in rows.items() if text])
    text = "\n".join([table, *describe_failed_calls(job), *_describe_stacks(stacks)])
    report_job(job, found, as_json, text, nodes=nodes, **({"stacks": stacks} if stack else {}))


def _describe_stacks(stacks: list[Stacks]) -> Iterator[str]:
    for node in stacks:
        if not node.processes:
            yield f"\n{printable(node.node)} shows no Python process"
        for process in node.processes:
            yield "\n" + printable(f"{node.node}, process {process.pid}: {process.command}")
            lines = process.text.splitlines() or ["it does not answer: it may wait for a disk"]
            yield from (f"  {printable(line)}" for line in lines if line)
