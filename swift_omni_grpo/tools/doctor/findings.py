"""Defines the doctor's findings, and how they are shown."""

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal, TypeVar

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.wording import plural

FORMAT = 1
MEMORY, OPTIMIZATIONS = "memory", "optimizations"  # the codes of the notes that become a diagnosis's fields
LEVELS = ("error", "warning", "note")
_SHOWN = 10  # rows of a finding
_TOLERATED = 0.01  # the share of rows that a run may have to replace

Progress = Callable[[str, int, int | None], None]  # the stage, how much is done, and of how much


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor found, with its remedy.

    An error stops a run, a warning lets a run go on that is probably not the one meant, and a note informs.
    """

    level: Literal["error", "warning", "note"]
    code: str
    message: str
    remedy: str = ""

    def __post_init__(self) -> None:
        vars(self).update(message=redact(self.message), remedy=redact(self.remedy))

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


error, warning, note = partial(Finding, "error"), partial(Finding, "warning"), partial(Finding, "note")

T = TypeVar("T")
Findings = Iterator[Finding]
Check = Generator[Finding, None, T]  # yields findings, and then returns what later checks need


class Fatal(Exception):
    """Ends a check with an error. Its arguments are that finding's code, message and remedy."""


def attempt(code: str, validate: Callable[..., object], *arguments: object) -> Findings:
    """Call one of the run's own validations, and yield the error that it raises, if any."""
    try:
        validate(*arguments)
    except OmniGRPOError as problem:
        yield error(code, str(problem))


def cause(problem: BaseException) -> str:
    """Return another library's exception as one short sentence."""
    text = textwrap.shorten(redact(str(problem)), 400, placeholder=" ...")
    if not text or isinstance(problem, LookupError | AttributeError | TypeError):  # their text alone says little
        text = f"{type(problem).__name__} {text}".strip()
    return text if text.endswith((".", "?")) else f"{text}."


@dataclass(frozen=True)
class Fault:
    """A kind of fault in single rows.

    Without a `level`, a run survives it: it is a warning in a few rows, and an error in more than 1% of them.
    """

    code: str
    summary: str
    remedy: str
    level: Literal["error", "warning"] | None = None


class Tally:
    """Gathers the faults of single rows into one finding for each kind."""

    def __init__(self) -> None:
        self._places: defaultdict[Fault, dict[str, str]] = defaultdict(dict)

    def add(self, fault: Fault, place: str, detail: str = "") -> None:
        known = self._places[fault].get(place)
        self._places[fault][place] = f"{known}; {detail}" if known and detail not in known else detail

    def findings(self, rows: int) -> Findings:
        for fault, places in self._places.items():
            lines = [f"{place}: {detail}" if detail else place for place, detail in list(places.items())[:_SHOWN]]
            if len(places) > _SHOWN:
                lines.append(f"and {len(places) - _SHOWN:,} more")
            level = fault.level or ("error" if len(places) > _TOLERATED * rows else "warning")
            heading = f"{fault.summary} in {len(places):,} of {plural(rows, 'row')}:"
            yield Finding(level, fault.code, "\n".join([heading, *lines]), fault.remedy)


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's result for a recipe: its findings, the memory estimate, and the optimizations that it would use."""

    recipe: str
    findings: list[Finding]
    memory: str | None = None
    optimizations: str | None = None

    @classmethod
    def of(cls, recipe: str, found: list[Finding]) -> "Diagnosis":
        """Return the diagnosis of these findings, with each listed once."""
        summaries = {finding.code: finding.message for finding in found if finding.code in (MEMORY, OPTIMIZATIONS)}
        return cls(recipe, [finding for finding in dict.fromkeys(found) if finding.code not in summaries], **summaries)

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    def render(self) -> str:
        """Return the diagnosis as text for a terminal, with the gravest findings first."""
        lines = ["memory: " + textwrap.indent(self.memory, "    ").lstrip()] if self.memory else []
        lines += ["optimizations:", textwrap.indent(self.optimizations, "    ")] if self.optimizations else []
        for finding in sorted(self.findings, key=lambda finding: LEVELS.index(finding.level)):
            lines.append(f"{finding.level} [{finding.code}] " + textwrap.indent(finding.message, "    ").lstrip())
            if finding.remedy:
                lines.append(f"    -> {finding.remedy}")
        counts: Counter[str] = Counter(finding.level for finding in self.findings)
        summary = ", ".join(plural(counts[level], level) for level in LEVELS if counts[level])
        return "\n".join([*lines, f"{self.recipe}: {summary or 'no problem found'}."])

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "ok": self.ok, **asdict(self)}, indent=2)

    def __repr__(self) -> str:
        return self.render()
