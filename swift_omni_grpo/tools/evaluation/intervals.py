"""Gives the 95% interval of a figure, or of a difference between figures, with clips as the independent units."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]

_Z_SQUARED = special.ndtri(0.975) ** 2
_UNSEEN = 0.02  # the weight, in clips, of an extreme clip that the sample may have missed


class Estimate(TypedDict):
    """A figure with its 95% interval."""

    value: float | None  # None where no row counts
    interval: list[float] | None  # None for fewer than two clips


def ratio(sums: Array) -> Array:
    """Return column 0 over column 1, from (n, k) to (n,)."""
    return sums[:, 0] / sums[:, 1]


@dataclass(frozen=True)
class Statistic:
    """A figure that is a function of sums over rows, such as errors over words."""

    counts: Array  # (rows, k), with NaN in a row that does not count. Column 1 is the row's weight
    of_sums: Callable[[Array], Array] = ratio  # from (n, k) to (n,)
    low: float = 0.0
    high: float = 1.0  # which may be infinite

    def __getitem__(self, rows: Sequence[int]) -> "Statistic":
        return replace(self, counts=self.counts[rows])


def mean_of(scores: Sequence[float | None]) -> Statistic:
    """Return the mean of scores, which are taken to range from 0 to 1 unless some lie outside."""
    known = [score for score in scores if score is not None]
    counts = np.column_stack([np.array(scores, float), np.ones(len(scores))])
    return Statistic(counts, ratio, min([0.0, *known]), max([1.0, *known]))


def estimate(clips: Sequence[Hashable], added: Sequence[Statistic], subtracted: Sequence[Statistic] = ()) -> Estimate:
    """Estimate a sum of figures minus others, over the rows that count in all. `clips` names each row's clip."""
    terms = [*added, *subtracted]
    counted = ~np.isnan(np.hstack([term.counts for term in terms])).any(axis=1)
    names, members = np.unique(np.array(list(clips), str)[counted], return_inverse=True)
    values, weights = np.zeros(len(names) + 1), np.zeros(len(names))
    for sign, term in zip([1] * len(added) + [-1] * len(subtracted), terms, strict=True):
        sums = np.zeros((len(names), term.counts.shape[1]))
        np.add.at(sums, members, term.counts[counted])
        weights += sums[:, 1]
        with np.errstate(divide="ignore", invalid="ignore"):  # sums without weight give no value, as is checked below
            values += sign * term.of_sums(sums.sum(axis=0) - np.vstack([0 * sums.sum(axis=0), sums]))
    value, without_each = float(values[0]), values[1:]
    if not (weights.any() and np.isfinite(value)):
        return {"value": None, "interval": None}
    if np.count_nonzero(weights) < 2 or not np.isfinite(without_each).all():
        return {"value": value, "interval": None}
    low = sum(term.low for term in added) - sum(term.high for term in subtracted)
    high = sum(term.high for term in added) - sum(term.low for term in subtracted)
    span = max(term.high - term.low if np.isfinite(term.high) else 1.0 for term in terms)
    influences, size = value - without_each, weights.sum() ** 2 / (weights**2).sum()
    below, above = _tail(-influences, size, min(value - low, span)), _tail(influences, size, min(high - value, span))
    return {"value": value, "interval": [max(value - below, low), min(value + above, high)]}


def _tail(influences: Array, size: float, room: float) -> float:
    """Return how far the interval extends upwards, given how much each clip raises the figure.

    This is the jackknife's t interval. As in Wilson's, the variance is taken at the interval's end, towards which it
    grows with the skewness. `size` is the effective number of clips, and `room` how far one clip could lie above.
    """
    variance = (influences**2).sum() * (1 - 1 / len(influences))
    # Where the clips hardly vary, the skewness is that of the unseen clip, which keeps the width above zero.
    unseen = max(room, 0.0) / (size + _Z_SQUARED)
    second, third = ((influences**power).sum() + _UNSEEN * unseen**power for power in (2, 3))
    shift = _Z_SQUARED * max(third, 0.0) / second / 2 if second else 0.0
    return float(shift + np.sqrt(shift**2 + special.stdtrit(max(size - 1, 1), 0.975) ** 2 * variance))
