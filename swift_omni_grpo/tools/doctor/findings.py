"""What the doctor found, and how it is shown."""

import difflib
import json
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

FORMAT = 1
LEVELS = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """An error stops a run, a warning lets one go on that is probably not the one meant, and a note informs."""

    level: Literal["error", "warning", "note"]
    code: str
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


def error(code: str, message: str, remedy: str = "") -> Finding:
    return Finding("error", code, message, remedy)


def warning(code: str, message: str, remedy: str = "") -> Finding:
    return Finding("warning", code, message, remedy)


def note(code: str, message: str, remedy: str = "") -> Finding:
    return Finding("note", code, message, remedy)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise


def cause(problem: BaseException) -> str:
    """Another library's exception as one short sentence."""
    text = textwrap.shorten(str(problem), 400, placeholder=" ...")
    if not text or isinstance(problem, LookupError | AttributeError | TypeError):  # their text alone says little
        text = f"{type(problem).__name__} {text}".strip()
    return text if text.endswith((".", "?")) else f"{text}."


@dataclass(frozen=True)
class Diagnosis:
    recipe: str
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    def render(self) -> str:
        """For a terminal, the gravest first."""
        lines = []
        for finding in sorted(self.findings, key=lambda finding: LEVELS.index(finding.level)):
            lines.append(f"{finding.level} [{finding.code}] " + textwrap.indent(finding.message, "    ").lstrip())
            if finding.remedy:
                lines.append(f"    -> {finding.remedy}")
        counts: Counter[str] = Counter(finding.level for finding in self.findings)
        summary = ", ".join(count(counts[level], level) for level in LEVELS if counts[level])
        return "\n".join([*lines, f"{self.recipe}: {summary or 'no problem found'}."])

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "ok": self.ok, **asdict(self)}, indent=2)

    def __repr__(self) -> str:
        return self.render()
