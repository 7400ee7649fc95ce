"""Holds an evaluation's answers and scores, and makes its stored record of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from swift_omni_grpo.tools.data.convert import MEDIA_COLUMNS
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.identity import identify
from swift_omni_grpo.utils.secrets import redact

FORMAT = 1
CONVERTED = "The rows were converted from"  # how a note begins
WHOLE, UNREACHABLE = "whole", "cannot be hidden"
HIDES = {"muted": "audio", "blanked": "image"}  # each other condition, and the modality that it takes away


_RECORDED = ("completion", "finish_reason", "prompt_tokens", "scores")
_NOT_COLUMNS = ("messages", "solution", "id", *MEDIA_COLUMNS)


def stored_columns(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that a result keeps, by which it is grouped and scored again."""
    columns = {name: value for name, value in values.items() if name not in _NOT_COLUMNS and value is not None}
    return {name: value for name, value in columns.items() if not isinstance(value, dict | bytes)}


@dataclass
class Answer:
    """One completion for a row, with its scores."""

    completion: str
    prompt_tokens: int
    finish_reason: str | None
    token_ids: list[int] = field(default_factory=list)
    modalities: set[str] = field(default_factory=set)  # what the model got from the row's media
    unreachable: set[str] = field(default_factory=set)  # what the template reads so that it cannot be hidden
    scores: dict[str, float | None] = field(default_factory=dict)


@dataclass
class Answered:
    """A row with its answers under each condition."""

    row: Row
    answers: dict[str, list[Answer]]  # each sample's, only under the conditions that change this row

    @classmethod
    def restored(cls, row: Row, record: dict[str, Any], unreachable: set[str]) -> "Answered":
        stored = {name: record[name].get("samples") or [record[name]] for name in (WHOLE, *HIDES) if name in record}
        return cls(row, {name: [Answer(**one, unreachable=unreachable) for one in own] for name, own in stored.items()})

    @cached_property
    def _identity(self) -> dict[str, str | None]:
        return identify(self.row.values)

    def under(self, condition: str) -> list[Answer]:
        return self.answers.get(condition, self.answers[WHOLE])

    def score(self, reward: str, condition: str) -> float | None:
        scores = [score for answer in self.under(condition) if (score := answer.scores[reward]) is not None]
        return fmean(scores) if scores else None

    def record(self, conditions: Sequence[str]) -> dict[str, Any]:
        """Return the row's record. Of several samples, a condition has the first one's text and their mean scores."""
        row, values = self.row, self.row.values
        record = {"line": row.line, "index": row.index, "id": values.get("id"), "solution": values.get("solution")}
        record |= {"columns": stored_columns(values), **self._identity}
        for condition in filter(self.answers.__contains__, conditions):
            each = [{name: getattr(answer, name) for name in _RECORDED} for answer in self.answers[condition]]
            means = {"scores": {reward: self.score(reward, condition) for reward in each[0]["scores"]}}
            record[condition] = each[0] | means | ({"samples": each} if len(each) > 1 else {})
        return record


@dataclass
class Results:
    """The answered rows of an evaluation so far, and the rows that failed."""

    rewards: Sequence[str]
    rows: list[Answered] = field(default_factory=list)
    bad_rows: list[Problem] = field(default_factory=list)
    reward_failures: list[Problem] = field(default_factory=list)

    def restore(self, earlier: dict[str, Any], rows: list[Row]) -> list[Row]:
        """Take over an earlier result's answers, and return the rows that are left, its bad ones too."""
        done = {row["index"]: row for row in earlier["rows"]}
        unreachable = {HIDES[name] for name, reason in earlier["left_out"].items() if UNREACHABLE in reason}
        self.rows = [Answered.restored(row, done[row.index], unreachable) for row in rows if row.index in done]
        lines = {row.row.line for row in self.rows}
        self.reward_failures = [Problem(**one) for one in earlier["reward_failures"] if one["line"] in lines]
        return [row for row in rows if row.index not in done]

    def left_out(self) -> dict[str, str]:
        """Return the conditions that do not apply, each with the reason."""
        reasons = {}
        for condition, modality in HIDES.items():
            if any(modality in row.under(WHOLE)[0].unreachable for row in self.rows):
                reasons[condition] = f"this model's template reads the files itself, so the {modality} {UNREACHABLE}"
            elif not self._changed(condition):
                reasons[condition] = f"the model gets no {modality} from any row"
        return reasons

    def summary(self) -> dict[str, Any]:
        left_out = self.left_out()
        conditions = [WHOLE, *(name for name in HIDES if name not in left_out)]
        return {
            "rows_scored": len(self.rows),
            "scores": {name: {under: self._score(name, under) for under in conditions} for name in self.rewards},
            "conditions": {under: {"rows": self._changed(under), "cut_off": self._cut(under)} for under in conditions},
            "left_out": left_out,
            "bad_rows": [
                {"line": problem.line, "cause": redact(problem.cause)}  # it may quote a URL with its token
                for problem in sorted(self.bad_rows, key=lambda problem: problem.line)
            ],
            "reward_failures": [asdict(problem) for problem in self.reward_failures],
        }

    def row_records(self) -> list[dict[str, Any]]:
        conditions = [name for name in (WHOLE, *HIDES) if name not in self.left_out()]
        return [row.record(conditions) for row in sorted(self.rows, key=lambda answered: answered.row.index)]

    def _changed(self, condition: str) -> int:
        return sum(condition in row.answers for row in self.rows)

    def _cut(self, condition: str) -> int:
        return sum(answer.finish_reason == "length" for row in self.rows for answer in row.under(condition))

    def _score(self, reward: str, condition: str) -> dict[str, Any]:
        scores = [score for row in self.rows if (score := row.score(reward, condition)) is not None]
        mean = fmean(scores) if scores else None
        return {"mean": mean, "scored": len(scores), "missing": len(self.rows) - len(scores)}
