"""Defines the result file of an evaluation: how its rows and totals are made, and how they are read."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.options import question
from swift_omni_grpo.tools.data.convert import MEDIA_COLUMNS
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.identity import identify
from swift_omni_grpo.utils.rows import TOOL_CALLS
from swift_omni_grpo.utils.secrets import redact

Record = dict[str, Any]  # a result, or one of its rows

FORMAT = 1
CONVERTED = "The rows were converted from"  # how a note begins
WHOLE = "whole"
HIDES = {"muted": "audio", "blanked": "image"}  # the conditions that take a modality away
NO_TOOLS = "no_tools"
CONDITIONS = (WHOLE, NO_TOOLS, *HIDES)

_UNREACHABLE = "cannot be hidden"
_RECORDED = ("completion", "finish_reason", "prompt_tokens", "scores")
_OF_A_CALL = ("turn", "name", "arguments", "outcome", "span", "cause")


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
    rollout_infos: Record = field(default_factory=dict)  # of a completion with tools

    def record(self) -> Record:
        calls = self.rollout_infos.get(TOOL_CALLS)
        kept = [{name: call[name] for name in _OF_A_CALL} for call in calls or ()]
        return {name: getattr(self, name) for name in _RECORDED} | ({} if calls is None else {"tool_calls": kept})


Answered = tuple[Row, dict[str, list[Answer]]]  # each sample's answer, under the conditions that change the row


@dataclass
class Results:
    """The records of the rows that an evaluation has answered so far, and the rows that failed."""

    rewards: Sequence[str]
    rows: list[Record] = field(default_factory=list)
    bad_rows: list[Problem] = field(default_factory=list)
    reward_failures: list[Problem] = field(default_factory=list)
    unreachable: set[str] = field(default_factory=set)

    def add(self, answered: Iterable[Answered]) -> None:
        for row, answers in answered:
            self.unreachable |= answers[WHOLE][0].unreachable
            self.rows.append(record := row_record(row))
            for condition, own in answers.items():
                record[condition] = merge_samples([answer.record() for answer in own])

    def restore(self, earlier: Record, rows: list[Row]) -> list[Row]:
        """Take over an earlier result's answers, and return the rows that are left, its bad ones too."""
        done = {row["index"]: row for row in earlier["rows"]}
        self.unreachable = {HIDES[name] for name, reason in earlier["left_out"].items() if _UNREACHABLE in reason}
        self.rows = [done[row.index] | row_record(row) for row in rows if row.index in done]
        lines = {row["line"] for row in self.rows}
        self.reward_failures = [Problem(**one) for one in earlier["reward_failures"] if one["line"] in lines]
        return [row for row in rows if row.index not in done]

    def record(self) -> Record:
        """Return the totals and the rows, without the conditions that do not apply."""
        left_out = {}
        for condition, modality in HIDES.items():
            if modality in self.unreachable:
                left_out[condition] = f"this model's template reads the files itself, so the {modality} {_UNREACHABLE}"
            elif not any(condition in row for row in self.rows):
                left_out[condition] = f"the model gets no {modality} from any row"
        conditions = [name for name in CONDITIONS if name not in left_out and any(name in row for row in self.rows)]
        rows = [{name: value for name, value in row.items() if name not in left_out} for row in self.rows]
        return {
            "rows_scored": len(rows),
            "scores": {name: {one: self._score(name, one) for one in conditions} for name in self.rewards},
            "conditions": {one: self._counts(one) for one in conditions},
            "left_out": left_out,
            "bad_rows": [
                {"line": problem.line, "cause": redact(problem.cause)}  # it may quote a URL with its token
                for problem in sorted(self.bad_rows, key=lambda problem: problem.line)
            ],
            "reward_failures": [asdict(problem) for problem in self.reward_failures],
            "rows": sorted(rows, key=lambda row: row["index"]),
        }

    def _counts(self, condition: str) -> Record:
        answers = [one for row in self.rows for one in samples(row, condition)]
        cut_off = sum(one["finish_reason"] == "length" for one in answers)
        counts: Record = {"rows": sum(condition in row for row in self.rows), "cut_off": cut_off}
        if any("tool_calls" in one for one in answers):
            outcomes = [call["outcome"] for one in answers for call in one.get("tool_calls", ())]
            counts["tool_calls"] = {"mean": len(outcomes) / len(answers)}
            counts["tool_calls"] |= {outcome: outcomes.count(outcome) for outcome in ("bad", "failed")}
        return counts

    def _score(self, reward: str, condition: str) -> Record:
        scores = [under(row, condition)["scores"][reward] for row in self.rows]
        return {"mean": _mean(scores), "scored": len(scores) - scores.count(None), "missing": scores.count(None)}


def row_record(row: Row) -> Record:
    """Return what a result keeps of a row beside its answers: enough to pair it, group it and score it again."""
    values = row.values
    columns = {name: value for name, value in values.items() if name not in ("id", "solution") and is_kept(name, value)}
    record = {"line": row.line, "index": row.index, "id": values.get("id"), "solution": values.get("solution")}
    return record | {"columns": columns, "user_text": question(values.get("messages")), **identify(values)}


def is_kept(column: str, value: object) -> bool:
    """Tell whether a result keeps this cell, so that its rows can be grouped by the column."""
    may_hold_file = isinstance(value, dict | bytes) and column != "options"
    return not (column in ("messages", *MEDIA_COLUMNS) or value is None or may_hold_file)


def merge_samples(answers: list[Record]) -> Record:
    """Return a row's record under one condition. Of several samples, it has the first one's text and mean scores."""
    means = {name: _mean(one["scores"][name] for one in answers) for name in answers[0]["scores"]}
    return answers[0] | {"scores": means} | ({"samples": answers} if len(answers) > 1 else {})


def _mean(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def read_result(path: Path) -> Record:
    """Return a stored result of any release, or raise DataError."""
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise DataError(f"{path} is not JSON ({error}). Give the result file that `omni-grpo eval` wrote.") from error
    if not (isinstance(record, dict) and {"format", "scores", "rows"} <= record.keys()):
        raise DataError(f"{path} is no result with rows. Give the file that `omni-grpo eval` wrote to --output.")
    if record["format"] != FORMAT:
        raise DataError(f"{path} has format {record['format']}, and this release reads {FORMAT}. Upgrade it.")
    return record


def under(row: Record, condition: str) -> Record:
    """Return a row's record under a condition. A row that the condition does not change keeps its whole answer."""
    return row[condition if condition in row else WHOLE]


def samples(row: Record, condition: str = WHOLE) -> list[Record]:
    """Return each of a row's answers under a condition."""
    return under(row, condition).get("samples") or [under(row, condition)]


def columns_of(row: Record) -> Record:
    return {"id": row.get("id"), "solution": row["solution"]} | row.get("columns", {})
