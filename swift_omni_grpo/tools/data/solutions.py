"""Checks that a row's own solution earns the whole of its reward."""

import functools
import re

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.data.task import FREE, NUMBER, POINT, SPAN, SPEECH, TRANSLATION

# Scoring costs more than converting, so these forms are taken on trust. A property test holds them to it.
_DECIMAL = r"\d{1,9}(?:\.\d{1,9})?"
_TRUSTED = {NUMBER: re.compile(f"-?{_DECIMAL}", re.A), SPAN: re.compile(f"{_DECIMAL} to {_DECIMAL}", re.A)}
_WORDS = re.compile(r"[\"' ]*[^\W_][^<>\[\]\\\ufe00-\ufe6f\uff1c-\uff3d]*")
_TRUSTED |= dict.fromkeys((SPEECH, FREE, TRANSLATION), _WORDS)


def require_rewarded(problem_type: str, solution: str) -> None:
    """Raise ValueError if the reward for `problem_type` cannot read the solution, or does not pay it."""
    if not solution:
        raise ValueError("its transcript is empty, so no reward can score it")
    is_trusted = problem_type in _TRUSTED and _TRUSTED[problem_type].fullmatch(solution)
    if not is_trusted and (cause := _why_unrewarded(problem_type, solution)):
        raise ValueError(cause)


@functools.lru_cache(maxsize=1024)
def _why_unrewarded(problem_type: str, solution: str) -> str | None:
    """Return why a solution, given as the answer, earns less than 1. Return None if it earns 1."""
    try:
        reward = route("box" if problem_type == POINT else problem_type)  # a point's solution is a box
    except DataError:  # a problem_type of the user's own, for which `convert` names no reward
        return None
    if set(reward.required_columns) - {"solution"}:
        return None
    try:
        (score,) = reward.score([f"<answer>{solution}</answer>"], {"solution": [solution]})
    except DataError:
        return f"{reward.name} cannot read its solution {solution!r:.60}"
    return None if score and score > 1 - 1e-6 else f"{reward.name} does not pay its own solution {solution!r:.60}"
