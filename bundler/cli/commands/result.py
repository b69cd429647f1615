from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import attend
from bundler.cli.job_lists import jobs_from
from bundler.cli.sweep_views import ResultFormat, show_result, show_results
from bundler.sweeps.handle import find_sweep


@click.command()
@console.jobs_argument
@click.option("--sort", metavar="[-]COLUMN", help="The table's order; - puts the largest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Write the table as a page, with plots.",
)
@console.json_flag
def result(
    job_ids: tuple[str, ...],
    cluster: str | None,
    sort: str | None,
    as_csv: bool,
    page: Path | None,
    as_json: bool,
) -> int:
    """Wait for a job, and print what it returned or raised. Interrupting this never cancels it.

    Several jobs make a table with a row for each, and so do the points of a sweep's file.

    \b
    Example:
      bundle result 3fa8 --json
      bundle result 3fa8 91c0 d27e --sort loss
      bundle result sweep.yaml --sort -accuracy --html sweep.html
    """
    if as_csv and as_json:
        raise BundleError("--csv and --json are both given", "keep one")
    shown_as = ResultFormat(as_json, as_csv, sort, page)
    if not job_ids[1:] and (sweep := find_sweep(next(iter(job_ids), None), cluster)):
        return show_result(sweep, shown_as)
    jobs = jobs_from(job_ids, cluster)
    if job_ids[1:] or sort or as_csv or page:
        return show_results(jobs, shown_as)
    return attend(jobs[0], as_json, with_log=False)
