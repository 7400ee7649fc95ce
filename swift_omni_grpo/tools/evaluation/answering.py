"""Answers and scores the rows, a batch at a time, under each condition."""

from collections.abc import Callable, Sequence
from typing import Protocol

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.reader import Problem, Row, listing
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE, Answer, Answered, Results

_HOPELESS = 32  # bad rows before the first good one, as with a wrong media root


class Model(Protocol):
    """What an evaluation needs from a model: answers to a batch of rows, with one modality hidden or none."""

    batch_size: int
    num_samples: int

    def answer(self, rows: Sequence[Row], hidden: str | None) -> list[Answer | Problem]: ...


Score = Callable[[Sequence[Answered]], list[Problem]]  # fills in each answer's scores, and returns its failures


def run(model: Model, score: Score, rows: Sequence[Row], results: Results, advance: Callable[[int], None]) -> None:
    """Answer and score the rows, adding to `results` after each batch so that an interruption keeps what is done."""
    for start in range(0, len(rows), model.batch_size):
        batch = rows[start : start + model.batch_size]
        answered, problems = _answer(model, batch)
        results.bad_rows += problems
        results.reward_failures += score(answered)
        results.rows += answered
        advance(len(batch))
        if not results.rows and start + len(batch) >= _HOPELESS:
            break
    if not results.rows:
        bad = results.bad_rows
        raise DataError(f"None of the {len(bad)} rows tried could be answered:\n{listing(bad)}")


def _answer(model: Model, batch: Sequence[Row]) -> tuple[list[Answered], list[Problem]]:
    """Answer a batch under each condition in turn, while its media are in memory.

    A row that fails under one condition counts under none.
    """
    answers: list[dict[str, list[Answer]]] = [{} for _ in batch]
    problems: dict[int, Problem] = {}
    for condition, modality in {WHOLE: None, **HIDES}.items():
        asked = [
            index
            for index, known in enumerate(answers)
            if index not in problems and (modality is None or modality in known[WHOLE][0].modalities)
            for _ in range(model.num_samples)
        ]
        outcomes = model.answer([batch[index] for index in asked], modality) if asked else []
        for index, outcome in zip(asked, outcomes, strict=True):
            if isinstance(outcome, Problem):
                problems[index] = outcome
            else:
                answers[index].setdefault(condition, []).append(outcome)
    answered = [Answered(row, answers[index]) for index, row in enumerate(batch) if index not in problems]
    return answered, list(problems.values())
