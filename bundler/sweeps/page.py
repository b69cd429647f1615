"""A table of results as a page with no script: the runs' curves, and each metric by each axis."""

from __future__ import annotations

import bisect
import html
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bundle_runner.frozen import frozen
from bundler.jobs.metrics import MOST_POINTS, Curve
from bundler.sweeps.tables import Row, Table, brief, cells, is_number, shown

Points = list[tuple[float, float]]

_WIDTH, _HEIGHT = 440, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 10, 42
_MOST_PLOTS, _MOST_LINES = 48, 200
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE = """body{font:14px system-ui,sans-serif;margin:2em;color:#222}
table{border-collapse:collapse;margin:1em 0;font-variant-numeric:tabular-nums}
td,th{padding:.3em .8em;border-bottom:1px solid #ddd;text-align:left}
figure{display:inline-block;margin:1em 1em 1em 0}figcaption{font-weight:600;margin-left:58px}
svg text{font-size:11px;fill:#555}line{stroke:#e5e5e5}circle{opacity:.7}polygon{opacity:.18}
polyline{fill:none;stroke-width:2}polyline.run{stroke-width:1;opacity:.45}
polyline:hover{stroke-width:3;opacity:1}ul{padding:0}li{display:inline-block;margin-right:1.5em}
i{display:inline-block;width:1.4em;height:4px;margin:0 .4em .2em 0}"""


class _Line(NamedTuple):
    run: str
    group: str
    points: Points


def as_page(table: Table, groups: Table | None) -> str:
    """With `groups`, each group of the table's rows gets a colour, a mean and a band."""
    group_by = groups.parameters if groups else ()
    rows = [row for row in table.rows if not groups or row["state"] == "succeeded"]
    labels = [
        " ".join(f"{k}={shown(row.get(k))}" for k in group_by) or table.label(row) for row in rows
    ]
    drawn = [(row, label) for row, label in zip(rows, labels, strict=True) if table.curves_of(row)]
    colours = {label: _colour(n) for n, label in enumerate(dict.fromkeys(g for _, g in drawn))}
    parts = [f"<h1>{html.escape(table.title)}</h1>", _table(groups) if groups else ""]
    if drawn:
        legend = (f'<li><i style="background:{c}"></i>{html.escape(g)}' for g, c in colours.items())
        parts += ["<h2>Curves</h2>", f"<ul>{''.join(list(legend)[:_MOST_LINES])}</ul>"]
        parts += ["<p>A thick line is a group's mean, and its band is one deviation.</p>"] * bool(
            groups
        )
        parts += _limited(list(_curve_plots(table, drawn[:_MOST_LINES], colours, bool(groups))))
        if drawn[_MOST_LINES:]:
            parts.append(f"<p>Only the first {_MOST_LINES} runs are drawn.</p>")
    varied = [key for key in table.parameters if len({shown(row.get(key)) for row in rows}) > 1]
    metrics = [
        key
        for key in table.metrics
        if len({row[key] for row in rows if is_number(row.get(key))}) > 1
    ]
    if pairs := [(metric, key) for metric in metrics for key in varied]:
        parts += ["<h2>Results</h2>", *_limited([_dot_plot(table, rows, *pair) for pair in pairs])]
    parts += ["<h2>Runs</h2>", _table(table)]
    head = f'<!doctype html><meta charset="utf-8"><title>{html.escape(table.title)}</title>'
    return "\n".join([f"{head}<style>{_STYLE}</style>", *filter(None, parts), ""])


def _limited(plots: list[str]) -> list[str]:
    more = len(plots) - _MOST_PLOTS
    return [*plots[:_MOST_PLOTS], f"<p>{more:,} more plots are left out.</p>" if more > 0 else ""]


def _colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360} 60% 45%)"


def _table(table: Table) -> str:
    heading, *body = ([html.escape(cell) for cell in line] for line in cells(table.rows))
    lines = [f"<tr><th>{'<th>'.join(heading)}", *(f"<tr><td>{'<td>'.join(line)}" for line in body)]
    return "<table>\n{}\n</table>".format("\n".join(lines))


def _curve_plots(
    table: Table, drawn: Sequence[tuple[Row, str]], colours: dict[str, str], has_bands: bool
) -> Iterator[str]:
    by_metric: dict[tuple[str, str], list[_Line]] = {}
    for row, group in drawn:
        for name, curve in table.curves_of(row).items():
            by_metric.setdefault((name, curve.axis), []).append(
                _Line(table.label(row), group, _finite(curve))
            )
    for (name, axis), lines in by_metric.items():
        if lines := [line for line in lines if line.points]:
            yield _curve_plot(name, axis, lines, colours, has_bands)


def _finite(curve: Curve) -> Points:
    """A curve ends where its run has diverged."""
    end = next((n for n, point in enumerate(curve.points) if not all(map(is_number, point))), None)
    return curve.points[:end] or [point for point in curve.points if all(map(is_number, point))]


def _curve_plot(
    name: str, axis: str, lines: Sequence[_Line], colours: dict[str, str], has_bands: bool
) -> str:
    groups = dict.fromkeys(line.group for line in lines) if has_bands else {}
    bands = {
        group: band([line.points for line in lines if line.group == group]) for group in groups
    }
    xs, ys = ([point[n] for line in lines for point in line.points] for n in (0, 1))
    edges = [
        mean + side * spread
        for own in bands.values()
        for _, mean, spread in own
        for side in (-1, 1)
    ]
    frame = _Frame(_Scale.of(xs), _Scale.of([*ys, *edges], may_be_log=True))
    marks = []
    for group, own in bands.items():
        upper, lower = ([(x, mean + side * spread) for x, mean, spread in own] for side in (1, -1))
        marks.append(
            f'<polygon fill="{colours[group]}" points="{frame.path(upper + lower[::-1])}"/>'
        )
    thick = [_Line(group, group, [(x, mean) for x, mean, _ in own]) for group, own in bands.items()]
    for kind, some in (("run" if has_bands else "", lines), ("mean", thick)):
        marks += (
            f'<polyline class="{kind}" stroke="{colours[line.group]}" '
            f'points="{frame.path(line.points)}"><title>{html.escape(line.run)}</title></polyline>'
            for line in some
        )
    return frame.figure(name, axis, {x: f"{x:.6g}" for x in frame.across.ticks()}, marks)


def band(curves: Sequence[Points]) -> list[tuple[float, float, float]]:
    """Each step with the mean and the deviation there, over the steps that all the curves span."""
    first, last = max(curve[0][0] for curve in curves), min(curve[-1][0] for curve in curves)
    steps = sorted({x for curve in curves for x, _ in curve if first <= x <= last})
    steps = steps[:: -(len(steps) // MOST_POINTS + 1)][::-1]
    values = [[_value_at(curve, x) for curve in curves] for x in steps]
    return [
        (x, statistics.fmean(own), statistics.stdev(own) if own[1:] else 0.0)
        for x, own in zip(steps, values, strict=True)
    ]


def _value_at(curve: Points, x: float) -> float:
    index = bisect.bisect_left(curve, (x,))
    (x0, y0), (x1, y1) = curve[max(index - 1, 0)], curve[index]
    return y1 if x1 == x else y0 + (y1 - y0) * (x - x0) / (x1 - x0)


def _dot_plot(table: Table, rows: Sequence[Row], metric: str, key: str) -> str:
    """An axis has few values, so each gets an equal share of the width."""
    rows = [row for row in rows if key in row and is_number(row.get(metric))]
    if not rows:
        return ""
    values = sorted(
        (row[key] for row in rows), key=lambda v: (v, "") if is_number(v) else (math.inf, shown(v))
    )
    places = {label: place for place, label in enumerate(dict.fromkeys(map(brief, values)))}
    frame = _Frame(_Scale(-0.5, len(places) - 0.5), _Scale.of([row[metric] for row in rows]))
    marks = []
    for row in rows:
        x, y = frame.at(places[brief(row[key])], row[metric])
        title = f"<title>{html.escape(table.label(row))}</title>"
        marks.append(f'<circle r="4" fill="{_COLOURS[0]}" cx="{x}" cy="{y}">{title}</circle>')
    every = len(places) // 8 + 1
    labels = {float(place): label[:14] for label, place in places.items() if place % every == 0}
    return frame.figure(f"{metric} by {key}", key, labels, marks)


@frozen
class _Scale:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def of(cls, values: Sequence[float], may_be_log: bool = False) -> _Scale:
        low, high = min(values), max(values)
        if may_be_log and low > 0 and high > 300 * low:
            return cls(low / 1.2, high * 1.2, True)
        margin = (high / 30 - low / 30) or abs(low) / 20 or 1
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        own, low, high = (
            math.log(v) if self.is_log else v / 2 for v in (value, self.low, self.high)
        )
        return (own - low) / (high - low)

    def ticks(self) -> list[float]:
        """Up to seven round numbers."""
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: len(powers) // 7 + 1]]
        least = self.high / 6 - self.low / 6
        if not 1e-300 < least < 1e300:
            return []
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        return [
            n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


class _Frame(NamedTuple):
    across: _Scale
    up: _Scale

    def at(self, x: float, y: float) -> tuple[float, float]:
        width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
        shares = self.across.share(x), 1 - self.up.share(y)
        return round(_LEFT + width * shares[0], 1), round(_TOP + height * shares[1], 1)

    def path(self, points: Points) -> str:
        return " ".join("{},{}".format(*self.at(*point)) for point in points)

    def figure(self, caption: str, axis: str, labels: dict[float, str], marks: list[str]) -> str:
        grid, base = [], _HEIGHT - _BOTTOM
        for value in self.up.ticks():
            _, y = self.at(self.across.low, value)
            grid.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y}" y2="{y}"/>')
            grid.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{value:.6g}</text>')
        below = [(self.at(x, self.up.low)[0], base + 16, text) for x, text in labels.items()]
        below.append(((_WIDTH + _LEFT - _RIGHT) / 2, base + 34, axis))
        grid += (
            f'<text x="{x}" y="{y}" text-anchor="middle">{html.escape(t)}</text>'
            for x, y, t in below
        )
        title = html.escape(caption + " (logarithmic)" * self.up.is_log)
        picture = f'<svg width="{_WIDTH}" height="{_HEIGHT}">{"".join(grid + marks)}</svg>'
        return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"
