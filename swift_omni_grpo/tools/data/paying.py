"""Checks that a row's own solution earns the whole of its reward."""

import functools
import json
import re

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.task import FREE, NUMBER, POINT, SPAN, SPEECH, TRANSLATION

# Scoring costs more than converting, so these forms are taken on trust. A property test holds them to it.
_DECIMAL = r"\d{1,9}(?:\.\d{1,9})?"
_TRUSTED = {NUMBER: re.compile(f"-?{_DECIMAL}", re.A), SPAN: re.compile(f"{_DECIMAL} to {_DECIMAL}", re.A)}
_TRUSTED |= dict.fromkeys(
    (SPEECH, FREE, TRANSLATION), re.compile(r"[\"' ]*[^\W_][^<>\[\]\\\ufe00-\ufe6f\uff1c-\uff3d]*")
)


def require_paid(problem_type: str, solution: str) -> None:
    """Raise ValueError if the reward for `problem_type` cannot read the solution, or does not pay it."""
    is_trusted = problem_type in _TRUSTED and _TRUSTED[problem_type].fullmatch(solution)
    if not is_trusted and (cause := _unpaid(problem_type, solution)):
        raise ValueError(cause)


@functools.lru_cache(maxsize=1024)
def _unpaid(problem_type: str, solution: str) -> str | None:
    try:
        reward = route(problem_type)
    except DataError:  # a problem_type of the user's own, for which `convert` names no reward
        return None
    if set(reward.required_columns) - {"solution"}:
        return None
    answer = solution
    if problem_type == POINT:
        left, top, right, bottom = cells.boxes(solution)[0]
        answer = json.dumps([(left + right) / 2, (top + bottom) / 2])
    try:
        (score,) = reward.score([f"<answer>{answer}</answer>"], {"solution": [solution]})
    except DataError:
        return f"{reward.name} cannot read its solution {solution!r:.60}"
    return None if score and score > 1 - 1e-6 else f"{reward.name} does not pay its own solution {solution!r:.60}"
