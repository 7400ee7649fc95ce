"""Answers a batch of rows under each condition."""

from collections.abc import Callable, Sequence

from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE, Answer, Answered


def answer_batch(
    answer: Callable[[Sequence[Row], str | None], list[Answer | Problem]], batch: Sequence[Row], num_samples: int
) -> tuple[list[Answered], list[Problem]]:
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
            for _ in range(num_samples)
        ]
        outcomes = answer([batch[index] for index in asked], modality) if asked else []
        for index, outcome in zip(asked, outcomes, strict=True):
            if isinstance(outcome, Problem):
                problems[index] = outcome
            else:
                answers[index].setdefault(condition, []).append(outcome)
    return [(row, answers[index]) for index, row in enumerate(batch) if index not in problems], list(problems.values())
