"""The table that `status` and `result` show of a sweep, or of several jobs."""

from __future__ import annotations

import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.cli import console
from bundler.cli.job_lists import table_of_jobs
from bundler.cli.job_views import job_document
from bundler.cli.named_runs import Run
from bundler.config.resources import check_metrics
from bundler.jobs.handle import JobHandle, look_at
from bundler.jobs.status import Status
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.tables import Row, Table, as_csv, cells, for_json

EXIT_TIMEOUT = 124  # As that of the `timeout` command.

# The terminal's codes to cut long lines at its edge, and to erase so many lines above the cursor.
_CROPPED = "\033[?7l{}\033[?7h"
_ERASE_LINES = "\033[{}F\033[J"


@frozen
class ResultFormat:
    """How `bundle result` is to show its rows."""

    as_json: bool = False
    as_csv: bool = False
    sort: str | None = None
    page: Path | None = None
    group_by: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()  # They replace the patterns that each job was shipped with.
    timeout: float | None = None


def show_status(runs: Sequence[Run], as_json: bool) -> None:
    """On a terminal, a lone sweep is redrawn until every point has ended."""
    [first, *others] = runs
    is_live = sys.stdout.isatty() and console.is_interactive() and not as_json
    if is_live and isinstance(first, SweepHandle) and not others:
        _follow_live(first, None)
    table = _table_of(runs, ResultFormat())
    if as_json:
        console.answer_json(_document(runs, table.rows, ()))
    else:
        console.answer(_with_tally(table.rows))


def show_results(runs: Sequence[Run], shown_as: ResultFormat) -> int:
    check_metrics(shown_as.metrics)
    if shown_as.page and not shown_as.page.parent.is_dir():
        raise BundleError(f"--html: there is no folder {shown_as.page.parent}", "make it first")
    for sweep in (run for run in runs if isinstance(run, SweepHandle)):
        sweep.patterns = shown_as.metrics
    _wait(runs, shown_as.timeout)
    table, groups = _table_of(runs, shown_as), None
    if shown_as.group_by:
        groups = table.grouped(shown_as.group_by).in_order(shown_as.sort)
        if others := table.averaged_over(groups.parameters):
            console.step("groups", f"each mean is over {', '.join(others)}")
    table = table.in_order(None if groups else shown_as.sort)
    if shown_as.page:
        from bundler.sweeps.page import as_page

        records.publish(shown_as.page, as_page(table, groups).encode(errors="replace"))
        console.step("wrote", str(shown_as.page))
    if shown_as.as_json:
        more = {"groups": list(map(for_json, groups.rows))} if groups else {}
        console.answer_json(_document(runs, table.rows, shown_as.metrics) | more)
    elif shown_as.as_csv:
        console.answer(as_csv((groups or table).rows).removesuffix("\n"))
    else:
        console.answer(console.table(cells((groups or table).rows)))
    return _exit_code(table.rows)


def still_going(message: str) -> int:
    console.error(BundleError(message, "nothing was cancelled: ask again, or wait longer"))
    return EXIT_TIMEOUT


def _exit_code(rows: Sequence[Row]) -> int:
    are_points = all("point" in row for row in rows)
    of_all = f"of {len(rows)} {'points' if are_points else 'jobs'}"
    if going := sum(not Status(row["state"]).has_ended for row in rows):
        return still_going(f"{going} {of_all} have not ended")
    if failed := [row for row in rows if row["state"] != "succeeded"]:
        name = failed[0].get("point") or failed[0]["job"] or failed[0]["name"]
        hint = f"`bundle result {name}` says why"
        if failed[0].get("resumed"):
            hint += f", and `bundle ship --resume {name}` goes on with it"
        elif are_points:
            hint += ", and the same `bundle sweep` submits them again"
        console.error(BundleError(f"{len(failed)} {of_all} did not succeed", hint))
    return int(bool(failed))


def _wait(runs: Sequence[Run], timeout: float | None) -> None:
    """Shows a sweep's progress on stderr."""
    started = time.monotonic()
    with suppress(TimeoutError):
        for run in runs:
            left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            if isinstance(run, JobHandle):
                run.wait(left)
            elif console.is_interactive():
                _follow_live(run, left)
            else:
                told = ""
                for rows in run.watch(left):
                    if told != (told := _tally(rows)):
                        console.step("points", told)


def _table_of(runs: Sequence[Run], shown_as: ResultFormat) -> Table:
    jobs, with_curves = [run for run in runs if isinstance(run, JobHandle)], bool(shown_as.page)
    look_at(jobs)
    of_sweeps = [run.table(with_curves) for run in runs if isinstance(run, SweepHandle)]
    if len(runs) == 1 and of_sweeps:
        return of_sweeps[0]
    of_jobs = table_of_jobs(jobs, shown_as.metrics, with_curves, is_beside_sweeps=bool(of_sweeps))
    rows, parameters, curves = list(of_jobs.rows), list(of_jobs.parameters), dict(of_jobs.curves)
    for table in of_sweeps:
        parameters += ["name", "sweep", *table.parameters]
        for row in table.rows:
            own = {
                "job": row["job"],
                "state": row["state"],
                "name": row["point"],
                "sweep": table.title,
            }
            rows.append(
                own | {key: value for key, value in row.items() if key not in (*own, "point")}
            )
            curves[Table.key(rows[-1])] = table.curves_of(row)
    # A run that was named twice, alone and through its sweep, gets one row.
    rows = list({row["job"] or Table.key(row): row for row in rows}.values())
    return Table(of_jobs.title, rows, list(dict.fromkeys(parameters)), curves)


def _follow_live(sweep: SweepHandle, timeout: float | None) -> None:
    erase = ""
    try:
        for rows in sweep.watch(timeout, reads_running=True):
            size = shutil.get_terminal_size()
            # If the screen is too short for all the points, those that succeeded are left out.
            room = size.lines - 3
            going = sorted(rows, key=lambda row: row["state"] == "succeeded")
            *lines, tally = _with_tally(going if len(rows) > room else rows).splitlines()
            shown = [*lines[:room], tally]
            click.echo(erase + _CROPPED.format("\n".join(shown)), err=True)
            erase = _ERASE_LINES.format(len(shown))
    finally:
        click.echo(erase, err=True, nl=False)


def _with_tally(rows: list[Row]) -> str:
    return f"{console.table(cells(rows))}\n{_tally(rows)}"


def _tally(rows: list[Row]) -> str:
    return ", ".join(
        f"{count} {state}" for state, count in sorted(Counter(r["state"] for r in rows).items())
    )


def _document(runs: Sequence[Run], rows: list[Row], patterns: Sequence[str]) -> dict[str, Any]:
    """A lone sweep has `points`. Otherwise there are `jobs`, in the order of the rows."""
    states = {row["state"] for row in rows}
    state = next((s for s in ("running", "unknown", "pending") if s in states), None)
    state = state or ("succeeded" if states == {"succeeded"} else "failed")
    if len(runs) == 1 and isinstance(runs[0], SweepHandle):
        return {"sweep": runs[0].id, "state": state, "points": list(map(for_json, rows))}
    jobs = {run.id: run for run in runs if isinstance(run, JobHandle)}
    documents = [
        job_document(job, job.known(), patterns) if (job := jobs.get(row["job"])) else for_json(row)
        for row in rows
    ]
    is_one_job = patterns and len(runs) == 1 and rows[0]["job"] == runs[0].id
    return documents[0] if is_one_job else {"state": state, "jobs": documents}
