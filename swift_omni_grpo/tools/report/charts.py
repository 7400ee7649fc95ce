"""Computes the charts' geometry, in percent of their width and height. However long the run, their size is bounded."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from swift_omni_grpo.tools.report.formatting import figure, mean
from swift_omni_grpo.tools.report.stored_run import Points

_COLUMNS = 160  # steps beyond this are pooled
_MOST_DOTS = 40
_LOG_FROM = 100  # the ratio of the largest value to the smallest

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One metric's values by step."""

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


class Chart:
    """A line chart over `steps`, which all of a page's charts share so that they can be read against each other."""

    def __init__(
        self, steps: range, title: str, caption: str, series: list[Series], marks: Sequence[Mark], may_log: bool = False
    ) -> None:
        self._steps, self.title, self.caption = steps, title, caption
        self.series = [one for one in series if one.points]
        self.pooled = math.ceil(len(steps) / _COLUMNS)  # steps in each column
        values = [value for one in series for _, value in one.points if math.isfinite(value)]
        positive = [value for value in values if value > 1e-30]
        self.log = may_log and bool(positive) and max(positive) > _LOG_FROM * min(positive)
        heights = list(map(math.log10, positive)) if self.log else [0, *values]
        self._grid = _ticks(min(heights), max(heights), integer=self.log)
        labelled = [10.0**height for height in self._grid] if self.log else self._grid
        self.y_ticks = [(self._y(value), figure(value)) for value in labelled]
        round_steps = map(int, _ticks(steps[0], steps[-1], integer=True))
        self.x_ticks = [(self._x(step), f"{step:,}") for step in round_steps if step in steps]
        odd = [Mark(step, "bad", "Not finite") for one in series for step, at in one.points if not math.isfinite(at)]
        # Each column shows its gravest mark.
        gravest = {self._column(one.step): one for one in sorted([*marks, *odd], key=lambda one: one.tone == "bad")}
        self.marks = [(self._x(mark.step), mark) for mark in gravest.values()]

    def line(self, series: Series) -> str:
        """Return the SVG path through each column's mean."""
        return "".join(map(_path, self._segments(series)))

    def dots(self, series: Series) -> list[Point]:
        """Return the points that no line shows, and those of an evaluation if they are few."""
        shows_all = series.dashed and len(series.points) <= _MOST_DOTS
        return [point for segment in self._segments(series) if shows_all or len(segment) == 1 for point in segment]

    def band(self, series: Series) -> str:
        """Return the SVG path around each column's range."""
        pools = self._pools([point for point in series.points if math.isfinite(point[1])]).items()
        top = [(self._x(step), self._y(max(pool))) for step, pool in pools]
        return _path(top + [(self._x(step), self._y(min(pool))) for step, pool in reversed(pools)])

    def tooltips(self) -> list[tuple[float, float, str]]:
        """Return each column's left edge, width and values as text."""
        texts: dict[int, str] = {}
        for one in self.series:
            for step, pool in self._pools(one.points).items():
                heading = f"Step {step:,}" if self.pooled == 1 else f"The {self.pooled} steps from {step:,}"
                label = f"{one.name} in evaluation" if one.dashed else one.name
                texts[step] = f"{texts.get(step, heading)}\n{label}: {figure(mean(pool) if pool[1:] else pool[0])}"
        width = round(min(100 / max(len(texts) - 1, 1), 5), 2)
        return [(round(self._x(step) - width / 2, 2), width, text) for step, text in texts.items()]

    def _segments(self, series: Series) -> list[list[Point]]:
        """Return the line's parts: a column without a finite value breaks it."""
        means = [(step, mean(pool)) for step, pool in self._pools(series.points).items()]
        parts = itertools.groupby(means, lambda column: column[1] is None)
        return [[(self._x(step), self._y(value)) for step, value in part if value is not None] for _, part in parts]

    def _column(self, step: int) -> int:
        return step - (step - self._steps[0]) % self.pooled

    def _pools(self, points: Points) -> dict[int, list[float]]:
        pools = defaultdict(list)
        for step, value in points:
            pools[self._column(step)].append(value)
        return pools

    def _x(self, step: int) -> float:
        return round(100 * min(max((step - self._steps[0]) / max(len(self._steps) - 1, 1), 0), 1), 2)

    def _y(self, value: float) -> float:
        """Return a value's distance from the top. On a log scale, a zero lies at the bottom."""
        height = math.log10(max(value, 10.0 ** self._grid[0])) if self.log else value
        return round(100 * (self._grid[-1] - height) / (self._grid[-1] - self._grid[0]), 2)


def _ticks(low: float, high: float, *, integer: bool) -> list[float]:
    """Return round numbers, of which the outer two enclose the range."""
    locator = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=integer)
    return list(map(float, locator.tick_values(low, high if high - low > 1e-30 else low + 1)))


def _path(points: Sequence[Point]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in points) if points else ""
