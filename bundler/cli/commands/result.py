from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import attend, job_from
from bundler.sweeps.handle import find_sweep


@click.command()
@console.job_argument
@click.option("--sort", metavar="[-]COLUMN", help="A sweep's order; - puts the largest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a sweep's rows as CSV.")
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Write a sweep's page, with plots.",
)
@console.json_flag
def result(
    job_id: str | None,
    cluster: str | None,
    sort: str | None,
    as_csv: bool,
    page: Path | None,
    as_json: bool,
) -> int:
    """Wait for a job, and print what it returned or raised. Interrupting this never cancels it.

    For a sweep's file, it prints a row for each point.

    \b
    Example:
      bundle result 3fa8 --json
      bundle result sweep.yaml --sort -accuracy --html sweep.html
    """
    if as_csv and as_json:
        raise BundleError("--csv and --json are both given", "keep one")
    if sweep := find_sweep(job_id, cluster):
        from bundler.cli.sweep_views import ResultFormat, show_result

        return show_result(sweep, ResultFormat(as_json, as_csv, sort, page))
    if sort or as_csv or page:
        raise BundleError("--sort, --csv and --html are for sweeps", "name a sweep's file")
    return attend(job_from(job_id, cluster), as_json, with_log=False)
