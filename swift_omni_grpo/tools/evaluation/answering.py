"""Answers a batch of rows under each condition."""

from collections.abc import Callable, Sequence

from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.results import CONDITIONS, HIDES, NO_TOOLS, WHOLE, Answer, Answered


def answer_batch(
    answer: Callable[[Sequence[Row], str], list[Answer | Problem]], batch: Sequence[Row], num_samples: int
) -> tuple[list[Answered], list[Problem]]:
    """Answer a batch under each condition in turn, while its media are in memory.

    A row that fails under one condition counts under none.
    """
    answers: list[dict[str, list[Answer]]] = [{} for _ in batch]
    problems: dict[int, Problem] = {}
    for condition in CONDITIONS:
        asked = [
            index
            for index, known in enumerate(answers)
            if index not in problems and (condition == WHOLE or _changes(condition, known[WHOLE]))
            for _ in range(num_samples)
        ]
        outcomes = answer([batch[index] for index in asked], condition) if asked else []
        for index, outcome in zip(asked, outcomes, strict=True):
            if isinstance(outcome, Problem):
                problems[index] = outcome
            else:
                answers[index].setdefault(condition, []).append(outcome)
    return [(row, answers[index]) for index, row in enumerate(batch) if index not in problems], list(problems.values())


def _changes(condition: str, whole: list[Answer]) -> bool:
    """Tell whether a condition takes something away that the row's whole answers had."""
    return any(one.rollout_infos if condition == NO_TOOLS else HIDES[condition] in one.modalities for one in whole)
