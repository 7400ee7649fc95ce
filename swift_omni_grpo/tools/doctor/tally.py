"""Gathers the faults of single rows into one finding for each kind."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from swift_omni_grpo.tools.doctor.findings import Finding, count

_SHOWN = 10
_TOLERATED = 0.01


@dataclass(frozen=True)
class Fault:
    """Without a level, a run survives it: it is a warning in a few rows, and an error in more than 1% of them."""

    code: str
    summary: str
    remedy: str
    level: Literal["error", "warning"] | None = None


class Tally:
    def __init__(self) -> None:
        self._places: defaultdict[Fault, dict[str, str]] = defaultdict(dict)

    def add(self, fault: Fault, place: str, detail: str = "") -> None:
        known = self._places[fault].get(place)
        self._places[fault][place] = f"{known}; {detail}" if known and detail not in known else detail

    def findings(self, rows: int) -> Iterator[Finding]:
        for fault, places in self._places.items():
            lines = [f"{place}: {detail}" if detail else place for place, detail in list(places.items())[:_SHOWN]]
            if len(places) > _SHOWN:
                lines.append(f"and {len(places) - _SHOWN:,} more")
            level = fault.level or ("error" if len(places) > _TOLERATED * rows else "warning")
            heading = f"{fault.summary} in {len(places):,} of {count(rows, 'row')}:"
            yield Finding(level, fault.code, "\n".join([heading, *lines]), fault.remedy)
