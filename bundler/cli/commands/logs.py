from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

import click

from bundle_runner.formats import rundir
from bundler.cli import console
from bundler.cli.named_runs import Run, labels_of, runs_from
from bundler.config.units import printable
from bundler.jobs.handle import JobHandle
from bundler.jobs.logs import lines_of_jobs
from bundler.jobs.watching import start_of_last
from bundler.transfer.fetch import read_file
from bundler.transport.base import Span


@click.command()
@console.jobs_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the jobs end.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines of each.")
@console.json_flag
def logs(
    job_ids: tuple[str, ...], cluster: str | None, follow: bool, tail: int | None, as_json: bool
) -> None:
    """Print the output of jobs, or of a sweep's points. Interrupting this never cancels one.

    Of several, each line starts with the name of its job.

    \b
    Example:
      bundle logs -f
      bundle logs base wide --tail 5
    """
    runs = runs_from(job_ids, cluster)
    if not job_ids[1:] and isinstance(job := runs[0], JobHandle):
        if as_json:
            text = b"".join(job.log(follow, tail)).decode(errors="replace")
            console.answer_json({"job": job.id, "state": job.look().state, "logs": text})
        for chunk in () if as_json else job.log(follow, tail):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return
    jobs = [j for run in runs for j in ([run] if isinstance(run, JobHandle) else run.jobs.values())]
    labels = dict(zip(jobs, labels_of(jobs), strict=True))
    lines = (
        *_of_points_with_no_job(runs, tail),
        *([] if follow and not as_json else _labelled(labels, follow, tail)),
    )
    if as_json:
        texts = {label: list[bytes]() for label in (*labels.values(), *(each for each, _ in lines))}
        for label, line in lines:
            texts[label].append(line + b"\n")
        known = {
            label: {"job": job.id, "state": job.known().state} for job, label in labels.items()
        }
        documents = [
            {"name": label, **known.get(label, {}), "logs": b"".join(own).decode(errors="replace")}
            for label, own in texts.items()
        ]
        console.answer_json({"jobs": documents})
        return
    width = max(map(len, labels.values()), default=0)
    for some in (lines, _labelled(labels, follow, tail) if follow else ()):
        for label, line in some:
            sys.stdout.buffer.write(f"{printable(label):{width}} | ".encode() + line + b"\n")
            sys.stdout.buffer.flush()


def _labelled(
    labels: dict[JobHandle, str], follow: bool, tail: int | None
) -> Iterator[tuple[str, bytes]]:
    return ((labels[job], line) for job, line in lines_of_jobs(list(labels), follow, tail))


def _of_points_with_no_job(runs: Sequence[Run], tail: int | None) -> Iterator[tuple[str, bytes]]:
    """A point's folder keeps its log after `gc` has removed its job."""
    for sweep in (run for run in runs if not isinstance(run, JobHandle)):
        for member in (each for each in sweep.members if each.folder not in sweep.jobs):
            path = f"{member.folder}/{rundir.LOG}"
            start = 0 if tail is None else start_of_last(sweep.host, path, tail)
            text = b"".join(read_file(sweep.host, Span(path, start)))
            yield from ((member.name, line) for line in text.splitlines())
