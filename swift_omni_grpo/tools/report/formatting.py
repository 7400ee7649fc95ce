"""Formats numbers and durations for a reader."""

import math
from collections.abc import Iterable

from swift_omni_grpo.utils.wording import shorten


def figure(value: float | None) -> str:
    """Return a number as text, with three significant digits or as a whole number."""
    if value is None:
        return "none"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' if value < 0 else ''}infinite"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, exponent = f"{value + 0.0:.3g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def as_text(value: object) -> str:
    """Return any value of a record as a line or two of text."""
    if isinstance(value, list):
        return shorten(", ".join(map(as_text, value)), 400)
    if isinstance(value, dict):
        return as_text([f"{key}: {as_text(part)}" for key, part in value.items()])
    return figure(value) if isinstance(value, float) else shorten(value, 400)


def duration(seconds: float) -> str:
    for size, unit, limit in ((0.001, "ms", 100), (1, "s", 120), (60, "min", 120), (3600, "h", 48)):
        if (count := seconds / size) < limit:
            return f"{count:.{0 if count >= 10 else 1 if count >= 1 else 2}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def mean(values: Iterable[float]) -> float | None:
    """Return the mean of the finite values, or None if there are none."""
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else None
