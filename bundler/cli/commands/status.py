from __future__ import annotations

import shlex
from collections.abc import Iterator

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import Stacks
from bundler.cli import console
from bundler.cli.job_lists import describe_commit
from bundler.cli.job_views import (
    advice,
    describe_failed_calls,
    describe_metrics,
    describe_nodes,
    describe_phases,
    report_job,
    seconds_left,
    written_metrics,
)
from bundler.cli.named_runs import runs_from
from bundler.config.resources import as_flags
from bundler.config.units import first_few, printable, show_duration
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import earlier_runs, recorded
from bundler.jobs.stacks import stacks_of
from bundler.jobs.status import job_error
from bundler.project.variables import describe_variables

_MOST_NAMED = 3


@click.command()
@console.jobs_argument
@click.option("--stack", is_flag=True, help="Also show where each Python process of the job is.")
@console.json_flag
def status(job_ids: tuple[str, ...], cluster: str | None, stack: bool, as_json: bool) -> None:
    """Show a job's state, or a table of several jobs or a sweep's points.

    JOB is a name, the start of an id, a sweep's file or a point. With none, it is the last one.

    \b
    Example:
      bundle status 3fa8
      bundle status base wide
    """
    [job, *_] = runs = runs_from(job_ids, cluster)
    if job_ids[1:] or not isinstance(job, JobHandle):
        from bundler.cli.result_views import show_status

        if stack:
            raise BundleError("--stack is for one job or point", "name one")
        show_status(runs, as_json)
        return
    record = job.record
    found = job.look()
    has_failed = found.has_ended and found.state != "succeeded"
    flags, left = as_flags(record.resources), seconds_left(job, found)
    nodes, stacks = job.usage_by_node(found), stacks_of(job, found) if stack else []
    used = describe_nodes(nodes, found)
    metrics = [] if as_json else describe_metrics(written_metrics(job))
    rows = {
        "job": f"{job.id} ({job.entry} on {record.address.name})",
        "state": found.state,
        "detail": job_error(job.id, found).message.partition("\n")[0]
        if has_failed
        else found.detail,
        "name": "" if job.name == job.id else job.name,
        **{
            key.replace("_", " "): _describe_runs(own)
            for key, own in earlier_runs(record, job.call).items()
        },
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
        "metrics": "\n".join(metrics),
        "used": "\n".join(used),
        "next time": advice(job, found, nodes),
        "folder": record.folder,
    }
    lines = {
        name: text.split("\n") if name in ("metrics", "used") else [text]
        for name, text in rows.items()
        if text
    }
    table = console.table(
        [(name * (not n), line) for name in lines for n, line in enumerate(lines[name])]
    )
    text = "\n".join([table, *describe_failed_calls(job), *_describe_stacks(stacks)])
    report_job(job, found, as_json, text, nodes=nodes, **({"stacks": stacks} if stack else {}))


def _describe_runs(given: str | list[str] | None) -> str:
    """Jobs get their names beside their ids."""
    runs = [given] if isinstance(given, str) else given or []
    records = (recorded(run) if run.isalnum() else None for run in runs[:_MOST_NAMED])
    names = [record and (record.resources.name or record.entry) for record in records]
    texts = [f"{run} ({name})" if name else run for run, name in zip(runs, names, strict=False)]
    return first_few([*texts, *runs[_MOST_NAMED:]], _MOST_NAMED)


def _describe_stacks(stacks: list[Stacks]) -> Iterator[str]:
    for node in stacks:
        if not node.processes:
            yield f"\n{printable(node.node)} shows no Python process"
        for process in node.processes:
            yield "\n" + printable(f"{node.node}, process {process.pid}: {process.command}")
            lines = process.text.splitlines() or ["it does not answer: it may wait for a disk"]
            yield from (f"  {printable(line)}" for line in lines if line)
