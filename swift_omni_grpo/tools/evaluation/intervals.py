"""95% intervals over rows, which are taken to be a sample of the task."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

Interval = list[float] | None  # None for fewer than two rows


def of_mean(scores: Sequence[float]) -> Interval:
    """Wilson's for right and wrong, which has a width even where all are right; else Student's."""
    if scores and set(scores) <= {0, 1}:
        return list(map(float, stats.binomtest(int(sum(scores)), len(scores)).proportion_ci(method="wilson")))
    return of_ratio(scores, [1] * len(scores))


def of_difference(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Of the mean of `second` less `first`, row by row."""
    differences = np.subtract(second, first)
    if not len(differences) or not {*first, *second} <= {0, 1}:
        return of_ratio(differences.tolist(), [1] * len(differences))
    # Agresti and Min's: half a row in each of the four cells, or few changed rows would seem certain.
    rows, changed, net = len(differences) + 2, np.abs(differences).sum() + 1, differences.sum()
    half = stats.norm.ppf(0.975) * np.sqrt(changed - net**2 / rows) / rows
    return [float(max(net / rows - half, -1)), float(min(net / rows + half, 1))]


def of_ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Interval:
    """Of one sum over another, such as errors over words."""
    if len(tops) < 2 or not sum(bottoms):
        return None
    ratio = sum(tops) / sum(bottoms)
    residuals = np.subtract(tops, ratio * np.asarray(bottoms))
    half = stats.t.ppf(0.975, len(tops) - 1) * residuals.std(ddof=1) * np.sqrt(len(tops)) / sum(bottoms)
    return [float(ratio - half), float(ratio + half)]
