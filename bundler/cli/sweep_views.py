"""What `status` and `result` show of a sweep."""

from __future__ import annotations

import math
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from bundle_runner.formats import records
from bundler.cli import console
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.tables import Row, as_csv, as_page, cells


@dataclass(frozen=True)
class ResultFormat:
    """How `bundle result` is to show a sweep's rows."""

    as_json: bool = False
    as_csv: bool = False
    sort: str | None = None
    page: Path | None = None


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
    if shown_as.page:
        records.publish(
            shown_as.page,
            as_page(sweep.record.name, rows, sweep.parameters).encode(errors="replace"),
        )
        console.step("wrote", str(shown_as.page))
    if shown_as.as_json:
        console.answer_json(_document(sweep, rows))
    else:
        console.answer(
            as_csv(rows).removesuffix("\n") if shown_as.as_csv else console.table(cells(rows))
        )
    if failed := sum(row["state"] != "succeeded" for row in rows):
        again = (
            "`bundle logs JOB` shows one's output, and the same `bundle sweep` submits them again"
        )
        console.labelled(
            "error", f"{failed} of {len(rows)} points did not succeed\n  hint: {again}"
        )
    return int(bool(failed))


def _follow(sweep: SweepHandle) -> list[Row]:
    drawn, told, rows = 0, "", []
    for rows in sweep.watch():
        if console.is_interactive():
            size = shutil.get_terminal_size()
            # Only what is still on the screen can be drawn over.
            going = sorted(rows, key=lambda row: row["state"] == "succeeded")
            lines = _table(going if len(rows) > size.lines - 3 else rows).splitlines()
            lines = [
                line[: size.columns - 1] for line in [*lines[:-1][: size.lines - 3], lines[-1]]
            ]
            click.echo(_rubbed_out(drawn) + "\n".join(lines), err=True, color=True)
            drawn = len(lines)
        elif told != (told := _tally(rows)):
            console.step("points", told)
    click.echo(_rubbed_out(drawn), nl=False, err=True, color=True)
    return rows


def _rubbed_out(lines: int) -> str:
    return f"\033[{lines}A\033[J" if lines else ""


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
