"""The geometry of the page's charts.

Positions are percentages of the plot, so a chart stretches to any width while its text keeps its size.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from task_builder.report.render.blocks import Block, counted

Points = Sequence[tuple[int, float]]

_COLUMNS = 300  # A longer curve keeps the lowest and the highest point in each.
_MOST_DOTS = 30
_LARGEST = 1e300  # Leaves room to subtract two values.


@dataclasses.dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]  # A position and its text.

    def position(self, value: float) -> float:
        return round(float(100 * (value - self.low) / (self.high - self.low)), 2)


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    series: int  # Which colour and dash it has.
    path: str
    dots: tuple[tuple[float, float], ...]
    band: str  # A closed path, one standard error either side of the line.


@dataclasses.dataclass(frozen=True)
class LineChart(Block):
    title: str
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    limit: tuple[float, str] | None
    note: str


@dataclasses.dataclass(frozen=True)
class BarChart(Block):
    x: Axis
    bars: tuple[tuple[str, float, bool], ...]  # A label, a length, and whether to stress it.
    spans: tuple[tuple[float, float], ...] = ()  # For each bar: one standard error either side of its end.


@dataclasses.dataclass(frozen=True)
class IntervalRow:
    label: str
    at: float | None = None  # None for a heading.
    span: tuple[float, float] | None = None
    stressed: bool = False


@dataclasses.dataclass(frozen=True)
class IntervalChart(Block):
    x: Axis
    rows: tuple[IntervalRow, ...]


def axis(label: str, low: float, high: float, *, whole: bool = False) -> Axis:
    """Covers low to high in at most five steps of 1, 2 or 5 times a power of ten."""
    if high - low <= max(1e-5 * abs(high), 1 / _LARGEST):
        margin = abs(high) / 10 or 1
        low, high = (low - margin if low else 0), high + max(margin, 1 / _LARGEST)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    for step in (max(factor * power, 1 if whole else 0) for factor in (1, 2, 5, 10, 20)):
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if last - first <= 5:
            break
    values = [index * step for index in range(first, last + 1)]
    ticks = tuple((round(100 * i / (last - first), 2), _tick_text(value)) for i, value in enumerate(values))
    return Axis(label, values[0], values[-1], ticks)


def _tick_text(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e9:
            return f"{value / size:.8g}{suffix}"
    return f"{value:,.8g}"


def line_chart(
    title: str,
    y_label: str,
    curves: Mapping[str, Points],
    *,
    covering: Sequence[float] = (),
    limit: tuple[float, str] | None = None,
    errors: Mapping[str, Points] | None = None,
) -> LineChart:
    """The y axis takes in `covering` and the limit as well as the curves. `errors` are by the curve's label."""
    arrays = {label: _ordered(points) for label, points in curves.items()}
    rounds, values = np.concatenate(list(arrays.values())).T
    finite = values[np.isfinite(values)]
    extremes = [*covering, *([finite.min(), finite.max()] if finite.size else []), *(limit or ())[:1]]
    x = axis("Round", 0, float(rounds.max(initial=1)), whole=True)
    y = axis(y_label, float(min(extremes, default=0)), float(max(extremes, default=1)))
    lost = values.size - finite.size
    lines = tuple(
        _line(label, i, points, x, y, dict((errors or {}).get(label, ())))
        for i, (label, points) in enumerate(arrays.items(), 1)
        if len(points)
    )
    notes = ["A band is one standard error of the noise either side."] * any(line.band for line in lines)
    if lost:
        notes.append(f"Not drawn: {counted(lost, 'value')} that {'is' if lost == 1 else 'are'} not finite.")
    marked = (round(100 - y.position(limit[0]), 2), limit[1]) if limit else None
    return LineChart(title, x, y, lines, marked, " ".join(notes))


def _ordered(points: Points) -> np.ndarray:
    array = np.array(points, dtype=float).reshape(-1, 2)
    array[:, 1] = np.where(np.isfinite(array[:, 1]), array[:, 1].clip(-_LARGEST, _LARGEST), np.nan)
    return array[np.argsort(array[:, 0], kind="stable")]


def _line(
    label: str, series: int, points: np.ndarray, x: Axis, y: Axis, errors: Mapping[float, float]
) -> Line:
    runs: list[list[tuple[float, float]]] = [[]]
    for round_, value in _thinned(points):
        if math.isnan(value):
            runs.append([])
        else:
            runs[-1].append((x.position(round_), round(100 - y.position(value), 2)))
    path = "".join("M" + " ".join(f"{a:g},{b:g}" for a, b in run) for run in runs if len(run) > 1)
    dots = tuple(dot for run in runs if len(run) == 1 or len(points) <= _MOST_DOTS for dot in run)
    return Line(label, series, path, dots, _band(_thinned(points), errors, x, y))


def _band(points: np.ndarray, errors: Mapping[float, float], x: Axis, y: Axis) -> str:
    known = [
        (at, value, errors[at]) for at, value in points if math.isfinite(value + errors.get(at, math.nan))
    ]
    edge = [(at, value + error) for at, value, error in known] + [
        (at, value - error) for at, value, error in known[::-1]
    ]
    corners = (
        f"{x.position(at):g},{100 - y.position(min(max(value, y.low), y.high)):g}" for at, value in edge
    )
    return f"M{' '.join(corners)}Z" if edge else ""


def _thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= 2 * _COLUMNS:
        return points
    kept = [points[:1]]
    for column in np.array_split(points[1:-1], _COLUMNS):
        values = column[:, 1]
        extremes = {0} if np.isnan(values).all() else {int(np.nanargmin(values)), int(np.nanargmax(values))}
        kept.append(column[sorted(extremes)])
    return np.concatenate([*kept, points[-1:]])


def bar_chart(
    label: str,
    bars: Sequence[tuple[str, float, bool]],
    text: Callable[[float], str],
    errors: Sequence[float] = (),
) -> BarChart:
    ends = [
        (value - error, value + error) for (_, value, _), error in zip(bars, errors, strict=False) if error
    ]
    x = axis(
        label, 0, min(max([0.0, *(value for _, value, _ in bars), *(high for _, high in ends)]), _LARGEST)
    )

    def length(value: float) -> float:
        return min(max(x.position(value), 0), 100)

    drawn = tuple((f"{name}: {text(value)}", length(value), own) for name, value, own in bars)
    return BarChart(x, drawn, tuple((length(low), length(high)) for low, high in ends))


def interval_chart(
    label: str, groups: Sequence[tuple[str, Sequence[tuple[str, float, float | None, float | None, bool]]]]
) -> IntervalChart:
    """Each group has a heading and rows: a label, a value, any ends of its interval, and whether to stress it."""
    values = [each for _, rows in groups for row in rows for each in row[1:4] if each is not None]
    x = axis(label, min(values), max(values))
    lines: list[IntervalRow] = []
    for heading, rows in groups:
        lines.append(IntervalRow(heading))
        for name, value, low, high, stressed in rows:
            span = None if low is None or high is None else (x.position(low), x.position(high))
            lines.append(IntervalRow(name, x.position(value), span, stressed))
    return IntervalChart(x, tuple(lines))
