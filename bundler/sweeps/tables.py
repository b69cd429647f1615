"""A sweep's rows as text, CSV or a page. Whatever a value holds, it stays text in each."""

from __future__ import annotations

import csv
import html
import io
import json
import math
from collections.abc import Sequence
from typing import Any

from bundle_runner.errors import BundleError, suggest

Row = dict[str, Any]

_WIDTH, _HEIGHT, _MARGIN = 340, 220, 52
_MOST_PLOTS = 48
_STYLE = """body{font:14px system-ui,sans-serif;margin:2em;color:#222}
table{border-collapse:collapse}td,th{padding:.3em .8em;border-bottom:1px solid #ddd;text-align:left}
figure{display:inline-block;margin:1em 1em 1em 0}svg text{font-size:11px;fill:#555}
circle{fill:#2a6fdb;opacity:.7}path{fill:none;stroke:#999}"""


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def columns_of(rows: Sequence[Row]) -> list[str]:
    last = ("job", "error") if any("point" in row for row in rows) else ("error",)
    return sorted({key: None for row in rows for key in row}, key=last.__contains__)


def sorted_by(rows: Sequence[Row], column: str) -> list[Row]:
    """As `--sort` takes it: a - before the column puts the largest first."""
    return in_order(rows, column.removeprefix("-"), "max" if column.startswith("-") else "min")


def in_order(rows: Sequence[Row], key: str, mode: str) -> list[Row]:
    """The best first, and last those that have no such value."""
    if key not in columns_of(rows) and any(row["state"] == "succeeded" for row in rows):
        hint = suggest(key, columns_of(rows), f"the columns are: {', '.join(columns_of(rows))}")
        raise BundleError(f"no row has {key!r} to sort by", hint)
    ranked = sorted(
        (r for r in rows if is_number(r.get(key))), key=lambda r: r[key], reverse=mode == "max"
    )
    named = sorted(
        (r for r in rows if isinstance(r.get(key), str)),
        key=lambda r: r[key],
        reverse=mode == "max",
    )
    rest = [r for r in rows if not is_number(r.get(key)) and not isinstance(r.get(key), str)]
    return ranked + named + rest


def cells(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """With a heading, and numbers cut short for reading."""
    columns = columns_of(rows)
    return [tuple(columns), *(tuple(_brief(row.get(key, "")) for key in columns) for row in rows)]


def as_csv(rows: Sequence[Row]) -> str:
    def cell(value: object) -> str:
        # A spreadsheet would take these for the start of a formula.
        is_risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_risky else shown(value)

    output, columns = io.StringIO(), columns_of(rows)
    lines = [columns, *([row.get(key, "") for key in columns] for row in rows)]
    csv.writer(output, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return output.getvalue()


def as_page(title: str, rows: Sequence[Row], parameters: Sequence[str]) -> str:
    varied = [key for key in parameters if len({shown(row.get(key)) for row in rows}) > 1]
    others = [key for key in columns_of(rows) if key not in parameters]
    metrics = [key for key in others if sum(is_number(row.get(key)) for row in rows) > 1]
    pairs = [(metric, key) for metric in metrics for key in varied][:_MOST_PLOTS]
    heading, *body = ([html.escape(cell) for cell in line] for line in cells(rows))
    lines = [f"<tr><th>{'<th>'.join(heading)}", *(f"<tr><td>{'<td>'.join(line)}" for line in body)]
    return (
        f'<!doctype html><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1>\n"
        + "".join(_plot(rows, metric, key) for metric, key in pairs)
        + "<table>\n{}\n</table>\n".format("\n".join(lines))
    )


def _plot(rows: Sequence[Row], metric: str, key: str) -> str:
    """An axis has few values, so each gets an equal share of the width."""
    rows = [row for row in rows if key in row and is_number(row.get(metric))]
    if not rows:
        return ""
    values = sorted(
        (row[key] for row in rows), key=lambda v: (v, "") if is_number(v) else (math.inf, shown(v))
    )
    labels = list(dict.fromkeys(map(_brief, values)))
    low, high = min(row[metric] for row in rows), max(row[metric] for row in rows)

    def across(label: str) -> float:
        return round(_MARGIN + (labels.index(label) + 0.5) * (_WIDTH - _MARGIN) / len(labels), 1)

    def down(value: float) -> float:
        return round(
            12 + (_HEIGHT - 52) * ((high - value) / (high - low) if high > low else 0.5), 1
        )

    marks = [f'<path d="M{_MARGIN} 0V{_HEIGHT - 28}H{_WIDTH}"/>']
    marks += [
        f'<text x="{_MARGIN - 4}" y="{down(v) + 4}" text-anchor="end">{v:.4g}</text>'
        for v in {low, high}
    ]
    marks += [
        f'<text x="{across(label)}" y="{_HEIGHT - 12}" text-anchor="middle">'
        f"{html.escape(label[:14])}</text>"
        for label in labels
    ]
    marks += [
        f'<circle r="4" cx="{across(_brief(row[key]))}" cy="{down(row[metric])}">'
        f"<title>{html.escape(row.get('point') or row['job'])}</title></circle>"
        for row in rows
    ]
    caption = html.escape(f"{metric} by {key}")
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    return (
        f"<figure><figcaption>{caption}</figcaption><svg {size}>{''.join(marks)}</svg></figure>\n"
    )


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else shown(value)
