"""What `status` and `result` show of a sweep, and `result` of several jobs."""

from __future__ import annotations

import math
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.cli import console
from bundler.cli.job_lists import result_rows
from bundler.cli.job_views import job_document
from bundler.jobs.handle import JobHandle
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.tables import Row, as_csv, as_page, cells, sorted_by


@frozen
class ResultFormat:
    """How `bundle result` is to show a sweep's rows."""

    as_json: bool = False
    as_csv: bool = False
    sort: str | None = None
    page: Path | None = None


# The terminal's codes to cut long lines at its edge, and to erase so many lines above the cursor.
_CROPPED = "\033[?7l{}\033[?7h"
_ERASE_LINES = "\033[{}F\033[J"


def show_status(sweep: SweepHandle, as_json: bool) -> None:
    """On a terminal it is redrawn until every point has ended."""
    if as_json:
        console.answer_json(_document(sweep, sweep.look()))
    elif sys.stdout.isatty() and console.is_interactive():
        console.answer(_table(_follow(sweep)))
    else:
        console.answer(_table(sweep.look()))


def show_result(sweep: SweepHandle, shown_as: ResultFormat) -> int:
    rows = sweep.sort(_follow(sweep), shown_as.sort)
    _show_rows(sweep.record.name, rows, sweep.parameters, _document(sweep, rows), shown_as)
    if failed := sum(row["state"] != "succeeded" for row in rows):
        again = (
            "`bundle logs JOB` shows one's output, and the same `bundle sweep` submits them again"
        )
        console.labelled(
            "error", f"{failed} of {len(rows)} points did not succeed\n  hint: {again}"
        )
    return int(bool(failed))


def show_results(jobs: Sequence[JobHandle], shown_as: ResultFormat) -> int:
    statuses = [job.wait(None) for job in jobs]
    rows, parameters = result_rows(jobs, statuses)
    if shown_as.sort:
        rows = sorted_by(rows, shown_as.sort)
    ended = {job.id: (job, status) for job, status in zip(jobs, statuses, strict=True)}
    documents = [job_document(*ended[row["job"]]) for row in rows if shown_as.as_json]
    _show_rows("Jobs", rows, parameters, {"jobs": documents}, shown_as)
    if failed := [row["job"] for row in rows if row["state"] != "succeeded"]:
        message = f"{len(failed)} of {len(rows)} jobs did not succeed"
        console.error(BundleError(message, f"`bundle result {failed[0]}` says why"))
    return int(bool(failed))


def _show_rows(
    title: str, rows: list[Row], parameters: list[str], document: object, shown_as: ResultFormat
) -> None:
    if shown_as.page:
        records.publish(shown_as.page, as_page(title, rows, parameters).encode(errors="replace"))
        console.step("wrote", str(shown_as.page))
    if shown_as.as_json:
        console.answer_json(document)
    elif shown_as.as_csv:
        console.answer(as_csv(rows).removesuffix("\n"))
    else:
        console.answer(console.table(cells(rows)))


def _follow(sweep: SweepHandle) -> list[Row]:
    """Shows progress on stderr until every point has ended, and returns the last rows."""
    if console.is_interactive():
        return _follow_live(sweep)
    told = ""
    for rows in sweep.watch():
        if told != (told := _tally(rows)):
            console.step("points", told)
    return rows


def _follow_live(sweep: SweepHandle) -> list[Row]:
    erase = ""
    try:
        for rows in sweep.watch():
            size = shutil.get_terminal_size()
            # If the screen is too short for all the points, those that succeeded are left out.
            room = size.lines - 3
            going = sorted(rows, key=lambda row: row["state"] == "succeeded")
            *lines, tally = _table(going if len(rows) > room else rows).splitlines()
            shown = [*lines[:room], tally]
            click.echo(erase + _CROPPED.format("\n".join(shown)), err=True)
            erase = _ERASE_LINES.format(len(shown))
    finally:
        click.echo(erase, err=True, nl=False)
    return rows


def _table(rows: list[Row]) -> str:
    return f"{console.table(cells(rows))}\n{_tally(rows)}"


def _tally(rows: list[Row]) -> str:
    return ", ".join(
        f"{count} {state}" for state, count in sorted(Counter(r["state"] for r in rows).items())
    )


def _document(sweep: SweepHandle, rows: list[Row]) -> dict[str, Any]:
    states = {row["state"] for row in rows}
    state = next((s for s in ("running", "unknown", "pending") if s in states), None)
    ending = "succeeded" if states == {"succeeded"} else "failed"
    # JSON has no NaN, which a diverged loss often is.
    plain = [
        {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in rows
    ]
    return {"sweep": sweep.id, "state": state or ending, "points": plain}
