"""Reads the JSON lines of a job that may be writing them, or have died doing so. What is left out is noted."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_omni_grpo.utils.wording import plural

Record = dict[str, Any]
_HUGE = 1e30


def parse(line: bytes) -> Record | None:
    """Return the JSON object in `line`, or None if it holds none."""
    try:
        record = json.loads(line.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def read(path: Path, notes: list[str], version: int | None = None) -> Iterator[Record]:
    """Yield the records of `path`, if it exists. With a `version`, only those of that format are yielded."""
    problems: Counter[str] = Counter()
    try:
        with path.open("rb") as file:
            for line in filter(bytes.strip, file):
                if (record := parse(line)) is None:
                    problems["not JSON" if line.endswith(b"\n") else "half-written, at the end"] += 1
                elif version is not None and record.get("format") != version:
                    problems[f"in another format than {version}; a newer swift-omni-grpo may read that"] += 1
                else:
                    yield record
    except FileNotFoundError:
        return
    except OSError as error:
        notes.append(f"{path} cannot be read: {error.strerror}.")
    notes += [f"{path.name}: left out {plural(count, 'line')} ({problem})." for problem, count in problems.items()]


def number(value: object) -> float | None:
    """Return `value` as a float, or None if it is no number. NaN and infinity are kept: a reader looks for them."""
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return max(-_HUGE, min(result, _HUGE)) if math.isfinite(result) else result


def integer(value: object) -> int | None:
    """Return `value` as a step or a count, or None if it cannot be one."""
    result = number(value)
    return int(result) if result is not None and 0 <= result < 1e12 else None


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def spread(count: int, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices below `count`. The last index is always among them."""
    if count <= most:
        return list(range(count))
    return [count - 1 - round(index * (count - 1) / max(most - 1, 1)) for index in reversed(range(most))]
