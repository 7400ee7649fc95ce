"""Compares the prompt that vLLM saw with the one that the trainer is about to learn from."""

from collections.abc import Callable, Sequence
from itertools import groupby

_CONTEXT = 40
_RUNS = 6


def first_difference(
    trainer: Sequence[int], prompt: Sequence[int], completion: Sequence[int], spell: Callable[[int], str]
) -> str | None:
    """None if the trainer's tokens are vLLM's prompt and then the completion; else where the two part."""
    rollout = [*prompt, *completion]
    if list(trainer[: len(rollout)]) == rollout:
        return None
    at = next((i for i, (a, b) in enumerate(zip(trainer, rollout, strict=False)) if a != b), len(trainer))
    return (
        f"they part at token {at} (vLLM's prompt has {len(prompt)})\n"
        f"  both:    {_runs(rollout[max(at - _CONTEXT, 0) : at], spell, last=True)}\n"
        f"  trainer: {_runs(trainer[at:], spell)}\n"
        f"  vLLM:    {_runs(rollout[at:], spell)}"
    )


def _runs(tokens: Sequence[int], spell: Callable[[int], str], *, last: bool = False) -> str:
    runs = [(token, sum(1 for _ in run)) for token, run in groupby(tokens)]
    shown = runs[-_RUNS:] if last else runs[:_RUNS]
    return " ".join(repr(spell(token)) + (f" x{count}" if count > 1 else "") for token, count in shown) or "(end)"
