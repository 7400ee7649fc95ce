"""An evaluation's answers and scores, and the record that is made of them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from swift_omni_grpo.tools.data.reader import Problem

FORMAT = 1
WHOLE = "whole"
HIDES = {"muted": "sound", "blanked": "picture"}  # each other condition, and the modality that it takes away


@dataclass
class Answer:
    completion: str
    prompt_tokens: int
    finish_reason: str | None
    token_ids: list[int]
    modalities: set[str]  # what the model got from the row's media
    unreachable: set[str]  # what the template reads in a way that leaves no chance to hide it
    scores: dict[str, float | None] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("completion", "finish_reason", "prompt_tokens", "scores")}


@dataclass
class Answered:
    row: dict[str, Any]
    line: int
    answers: dict[str, Answer]  # only under the conditions that change this row

    def under(self, condition: str) -> Answer:
        return self.answers.get(condition, self.answers[WHOLE])


@dataclass
class Results:
    rewards: Sequence[str]
    rows: list[Answered] = field(default_factory=list)
    bad_rows: list[Problem] = field(default_factory=list)
    reward_failures: list[Problem] = field(default_factory=list)

    def left_out(self) -> dict[str, str]:
        """The conditions that do not apply, each with the reason."""
        reasons = {}
        for condition, modality in HIDES.items():
            if any(modality in row.under(WHOLE).unreachable for row in self.rows):
                reasons[condition] = f"this model's template reads the files itself, so the {modality} cannot be hidden"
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
            "bad_rows": [asdict(problem) for problem in sorted(self.bad_rows, key=lambda problem: problem.line)],
            "reward_failures": [asdict(problem) for problem in self.reward_failures],
        }

    def row_records(self) -> list[dict[str, Any]]:
        left_out = self.left_out()
        return [
            {"line": row.line, "solution": row.row.get("solution")}
            | {under: answer.record() for under, answer in row.answers.items() if under not in left_out}
            for row in self.rows
        ]

    def _changed(self, condition: str) -> int:
        return sum(condition in row.answers for row in self.rows)

    def _cut(self, condition: str) -> int:
        return sum(row.under(condition).finish_reason == "length" for row in self.rows)

    def _score(self, reward: str, condition: str) -> dict[str, Any]:
        scores = [score for row in self.rows if (score := row.under(condition).scores[reward]) is not None]
        mean = fmean(scores) if scores else None
        return {"mean": mean, "scored": len(scores), "missing": len(self.rows) - len(scores)}
