from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import attend
from bundler.cli.job_views import report_job
from bundler.cli.named_runs import runs_from
from bundler.cli.result_views import ResultFormat, show_results, still_going
from bundler.config.units import parse_time_or_zero
from bundler.jobs.handle import JobHandle


@click.command()
@console.jobs_argument
@click.option("--metrics", metavar="GLOB", multiple=True, help="Read results from these files.")
@click.option(
    "--group-by",
    metavar="COLUMN",
    multiple=True,
    help="A row for each of its values, with the mean, deviation and count.",
)
@click.option("--sort", metavar="[-]COLUMN", help="The table's order; - puts the largest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Write the table as a page, with curves and plots.",
)
@click.option("--timeout", metavar="TIME", help="Wait no longer, and exit with 124. It may be 0.")
@console.json_flag
def result(
    job_ids: tuple[str, ...],
    cluster: str | None,
    metrics: tuple[str, ...],
    group_by: tuple[str, ...],
    sort: str | None,
    as_csv: bool,
    page: Path | None,
    timeout: str | None,
    as_json: bool,
) -> int:
    """Wait for a job, and print what it returned or raised. Interrupting this never cancels it.

    Several jobs make a table with a row for each, and so do a sweep's points.

    \b
    Example:
      bundle result 3fa8 --json --timeout 10m
      bundle result base wide --metrics results.json --sort loss
      bundle result sweep.yaml --group-by lr --html sweep.html
    """
    if as_csv and as_json:
        raise BundleError("--csv and --json are both given", "keep one")
    seconds = None
    if timeout is not None:
        seconds = parse_time_or_zero(timeout, "--timeout")
    columns = tuple(name.strip() for text in group_by for name in text.split(","))
    shown_as = ResultFormat(as_json, as_csv, sort, page, columns, metrics, seconds)
    [run, *_] = runs = runs_from(job_ids, cluster)
    is_plain = replace(shown_as, as_json=False, timeout=None) == ResultFormat()
    if job_ids[1:] or not (is_plain and isinstance(run, JobHandle)):
        return show_results(runs, shown_as)
    has_many = run.call is None and run.record.work.is_map
    if run.record.resources.metrics and run.record.work.command and has_many:
        return show_results(runs, shown_as)
    if seconds is not None:
        try:
            run.wait(seconds)
        except TimeoutError:
            report_job(run, run.known(), as_json, text=None)
            return still_going(f"job {run.id} is still {run.known().state}")
    return attend(run, as_json, with_log=False)
