"""A table of results: its order, its groups, and its text. Whatever a value holds stays text."""

from __future__ import annotations

import csv
import io
import json
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from bundle_runner.errors import BundleError, suggest
from bundle_runner.frozen import frozen
from bundler.jobs.metrics import Curve

Row = dict[str, Any]

_LARGEST = 1e300  # A deviation of larger values can overflow.
_OURS = ("point", "state", "job", "error")


@frozen
class Table:
    """A row for each job or point, or for each group of those."""

    title: str
    rows: list[Row]
    parameters: list[str]  # The columns that say what each run was given.
    curves: dict[tuple[str, str], dict[str, Curve]] = field(default_factory=dict)  # By `key`.
    metric: str | None = None  # It gives the order, unless another is asked for.
    mode: str = "min"

    @staticmethod
    def key(row: Row) -> tuple[str, str]:
        return row.get("job", ""), str(row.get("point") or (row.get("sweep"), row.get("name")))

    @property
    def metrics(self) -> list[str]:
        others = (*_OURS, "stale", *self.parameters)
        return [column for column in columns_of(self.rows) if column not in others]

    def curves_of(self, row: Row) -> dict[str, Curve]:
        return self.curves.get(self.key(row), {})

    def label(self, row: Row) -> str:
        name = row.get("name") if "name" in self.parameters else None
        return str(row.get("point") or (f"{name} ({row['job']})" if name else row["job"]))

    def column(self, name: str, purpose: str) -> str:
        """A command's option may be named without its dashes, and a group's mean by its metric."""
        columns = columns_of(self.rows)
        for candidate in (name, f"--{name}", f"-{name}", f"{name}.mean"):
            if candidate in columns:
                return candidate
        hint = suggest(name, columns, f"the columns are: {', '.join(columns)}")
        raise BundleError(f"no row has {name!r} to {purpose} by", hint)

    def in_order(self, by: str | None = None) -> Table:
        """`by` is a column, with a - before it for the largest first."""
        columns = columns_of(self.rows)
        if by is None or by == self.metric:
            by, is_falling = self.metric, self.mode == "max"
            if by not in columns and f"{by}.mean" not in columns:
                return self
        elif is_falling := by.startswith("-") and by not in columns:
            by = by[1:]
        if by is None or not any(row.get("state", "succeeded") == "succeeded" for row in self.rows):
            return replace(self, rows=_sorted(self.rows, by or "", is_falling))
        return replace(self, rows=_sorted(self.rows, self.column(by, "sort"), is_falling))

    def grouped(self, by: Sequence[str]) -> Table:
        """Only the runs that have succeeded count. The deviation is the sample's."""
        keys, groups = [self.column(name, "group") for name in by], dict[str, list[Row]]()
        for row in self.rows:
            groups.setdefault(repr([row.get(key) for key in keys]), []).append(row)
        metrics = [
            name
            for name in self.metrics
            if name not in keys and any(type(row.get(name)) in (int, float) for row in self.rows)
        ]
        rows = [
            {key: group[0][key] for key in keys if key in group[0]} | _summary(group, metrics, keys)
            for group in groups.values()
        ]
        return replace(self, rows=rows, parameters=keys, curves={})

    def averaged_over(self, by: Sequence[str]) -> list[str]:
        """The parameters that differ inside a group."""
        values: dict[tuple[str, str], set[str]] = {}
        for row in self.rows:
            for name in self.parameters:
                group = repr([row.get(key) for key in by])
                values.setdefault((name, group), set()).add(repr(row.get(name)))
        return list(dict.fromkeys(name for (name, _), own in values.items() if len(own) > 1))


def _summary(group: Sequence[Row], metrics: Sequence[str], keys: Collection[str]) -> Row:
    good = [row for row in group if row["state"] == "succeeded"]
    summary: Row = {"runs" if "count" in keys else "count": len(good)}
    for name in metrics:
        values = [row[name] for row in good if type(row.get(name)) in (int, float)]
        # A run that has diverged makes the mean NaN, and is not passed over.
        is_finite = all(abs(value) < _LARGEST for value in values)
        if values:
            summary[f"{name}.mean"] = (
                statistics.mean(values) if is_finite else sum(v / len(values) for v in values)
            )
        if values[1:]:
            summary[f"{name}.std"] = statistics.stdev(values) if is_finite else math.nan
        if len(values) != len(good):
            summary[f"{name}.count"] = len(values)
    if left_out := [row["state"] for row in group if row["state"] != "succeeded"]:
        summary["left out"] = ", ".join(f"{left_out.count(s)} {s}" for s in sorted(set(left_out)))
    for mark in (each for each in ("resumed", "stale") if each not in keys):
        if count := sum(bool(row.get(mark)) for row in good):
            summary[mark] = count
    return summary


def with_results(row: Row, results: Mapping[str, Any], taken: Collection[str] = ()) -> Row:
    """A result that has the name of another column gets a prefix."""
    used = {*row, *_OURS, *taken}
    return row | {f"result.{key}" if key in used else key: value for key, value in results.items()}


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def columns_of(rows: Sequence[Row]) -> list[str]:
    last = ("job", "error") if any("point" in row for row in rows) else ("error", "left out")
    columns = sorted({key: None for row in rows for key in row}, key=last.__contains__)
    # The first group may have one run, and so no deviation.
    means = {name: place for place, name in enumerate(columns) if name.endswith(".mean")}
    places = {
        name: means.get(f"{name.rpartition('.')[0]}.mean", n) for n, name in enumerate(columns)
    }
    return sorted(columns, key=places.__getitem__) if any("count" in r for r in rows) else columns


def _sorted(rows: Sequence[Row], key: str, is_falling: bool) -> list[Row]:
    """Numbers come first, then texts, and last the rows that have no such value."""
    numbers = [row for row in rows if is_number(row.get(key))]
    texts = [row for row in rows if isinstance(row.get(key), str)]
    rest = [r for r in rows if not is_number(r.get(key)) and not isinstance(r.get(key), str)]
    ranked = (
        sorted(some, key=lambda row: row[key], reverse=is_falling) for some in (numbers, texts)
    )
    return [*(row for some in ranked for row in some), *rest]


def cells(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """With a heading, and numbers cut short for reading."""
    columns = columns_of(rows)
    return [tuple(columns), *(tuple(brief(row.get(key, "")) for key in columns) for row in rows)]


def as_csv(rows: Sequence[Row]) -> str:
    def cell(value: object) -> str:
        # A spreadsheet would take these for the start of a formula.
        is_risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_risky else shown(value)

    output, columns = io.StringIO(), columns_of(rows)
    lines = [columns, *([row.get(key, "") for key in columns] for row in rows)]
    csv.writer(output, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return output.getvalue()


def for_json(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN, which a diverged loss often is."""
    return {k: str(v) if type(v) is float and not math.isfinite(v) else v for k, v in row.items()}


def brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else shown(value)
