"""Computes the charts' geometry, in percent of their width and height. However long the run, their size is bounded."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from swift_omni_grpo.tools.report.figures import figure, mean
from swift_omni_grpo.tools.report.stored_run import Points

_COLUMNS = 160  # steps beyond this are pooled
_DOTS = 40
_LOG_FROM = 100  # the ratio of the largest value to the smallest

Point = tuple[float, float]
Place = Callable[[float], float]


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    points: Points
    dashed: bool = False  # an evaluation's


@dataclass(frozen=True)
class Mark:
    """An event that is marked on a chart at its step."""

    step: int
    tone: str
    title: str


@dataclass(frozen=True)
class Shape:
    """One series as it is drawn: the SVG paths of its line and of the band around pooled steps, and its dots."""

    series: Series
    line: str
    area: str
    dots: list[Point]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    log: bool
    pooled: int
    shapes: list[Shape]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, Mark]]
    hovers: list[tuple[float, float, str]]  # left, width, text


class Plotter:
    """Draws charts over the same steps, so that they can be read against each other."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last = first, max(last, first + 1)
        self._width = math.ceil((self._last - first + 1) / _COLUMNS)

    def lines(
        self, title: str, caption: str, series: list[Series], marks: Sequence[Mark] = (), *, may_log: bool = False
    ) -> Chart:
        values = [value for one in series for _, value in one.points if math.isfinite(value)]
        positive = [value for value in values if value > 1e-30]
        log = may_log and bool(positive) and max(positive) > _LOG_FROM * min(positive)
        y, y_ticks = _axis(positive if log else values, log)
        steps = map(int, _ticks(self._first, self._last, integer=True))
        x_ticks = [(self._x(step), f"{step:,}") for step in steps if self._first <= step <= self._last]
        odd = [Mark(step, "bad", "Not finite") for one in series for step, at in one.points if not math.isfinite(at)]
        # Each column shows its gravest mark.
        gravest = {self._column(one.step): one for one in sorted([*marks, *odd], key=lambda one: one.tone == "bad")}
        placed = [(self._x(mark.step), mark) for mark in gravest.values()]
        shapes = [self._shape(one, y) for one in series if one.points]
        return Chart(title, caption, log, self._width, shapes, x_ticks, y_ticks, placed, self._hovers(series))

    def _shape(self, series: Series, y: Place) -> Shape:
        columns = [(self._x(step), pool) for step, pool in self._pools(series.points).items()]
        finite = [(x, pool) for x, whole in columns if (pool := list(filter(math.isfinite, whole)))]
        # A step without a finite value breaks the line.
        stretches = itertools.groupby([(x, mean(pool)) for x, pool in columns], lambda point: point[1] is None)
        drawn = [[(x, y(value)) for x, value in stretch if value is not None] for _, stretch in stretches]
        band = [(x, y(max(pool))) for x, pool in finite] + [(x, y(min(pool))) for x, pool in reversed(finite)]
        dots = [point for part in drawn if len(part) == 1 or (series.dashed and len(finite) <= _DOTS) for point in part]
        return Shape(series, "".join(map(_path, drawn)), _path(band) if self._width > 1 else "", dots)

    def _hovers(self, series: list[Series]) -> list[tuple[float, float, str]]:
        texts: dict[int, str] = {}
        for one in series:
            for step, pool in self._pools(one.points).items():
                heading = f"Step {step:,}" if self._width == 1 else f"The {self._width} steps from {step:,}"
                label = f"{one.name} in evaluation" if one.dashed else one.name
                texts[step] = f"{texts.get(step, heading)}\n{label}: {figure(mean(pool) if pool[1:] else pool[0])}"
        width = round(min(100 / max(len(texts) - 1, 1), 5), 2)
        return [(round(self._x(step) - width / 2, 2), width, text) for step, text in texts.items()]

    def _column(self, step: int) -> int:
        return step - (step - self._first) % self._width

    def _pools(self, points: Points) -> dict[int, list[float]]:
        pools = defaultdict(list)
        for step, value in points:
            pools[self._column(step)].append(value)
        return pools

    def _x(self, step: int) -> float:
        return round(100 * min(max((step - self._first) / (self._last - self._first), 0), 1), 2)


def _axis(values: list[float], log: bool) -> tuple[Place, list[tuple[float, str]]]:
    """Return a function that gives a value's place from the top, and the ticks.

    A log scale is a linear one of whole exponents.
    """
    ends = [math.log10(value) for value in values] if log else [0, *values]
    low, high = min(ends), max(ends)
    ticks = _ticks(low, high if high - low > 1e-30 else low + 1, integer=log)

    def y(value: float) -> float:  # on a log scale, a zero lies on the floor
        height = math.log10(max(value, 10.0 ** ticks[0])) if log else value
        return round(100 * (ticks[-1] - height) / (ticks[-1] - ticks[0]), 2)

    return y, [(y(value), figure(value)) for value in ([10.0**tick for tick in ticks] if log else ticks)]


def _ticks(low: float, high: float, *, integer: bool) -> list[float]:
    """Return round numbers, of which the outer two enclose the range."""
    return list(map(float, MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=integer).tick_values(low, high)))


def _path(points: Sequence[Point]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in points) if points else ""
