"""Compares what vLLM saw in each turn with what the trainer is about to learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from swift_omni_grpo.records import Turn

_CONTEXT = 40
_RUNS = 6


@dataclass
class Alignment:
    """The positions of vLLM's turns among a sample's tokens. Turns count from 1."""

    trained: list[int]  # the positions that the loss covers
    sampled: dict[int, tuple[int, float | None]] = field(default_factory=dict)  # by position: turn, vLLM's log-prob
    misplaced: list[int] = field(default_factory=list)  # turns that follow other tokens than in vLLM
    absent: list[int] = field(default_factory=list)  # a scheduler has dropped or rewritten them

    @classmethod
    def of(cls, ids: list[int], labels: Sequence[int], turns: Sequence[Turn]) -> "Alignment":
        """Locate each of vLLM's `turns` in the trainer's token `ids`."""
        found, others = cls([at for at, label in enumerate(labels) if label != -100]), []
        for number, turn in enumerate(turns, 1):
            if (end := turn.agrees_until(ids)) > len(turn.prompt):  # a scheduler may have cut it short
                found._place(number, turn, range(len(turn.prompt), end))
            else:
                others.append((number, turn))
        for number, turn in others:
            size, free = len(turn.sampled), (at for at in found.trained if at not in found.sampled)
            start = next((at for at in free if size and ids[at : at + size] == turn.sampled), None)
            (found.absent if start is None else found.misplaced).append(number)
            if start is not None:
                found._place(number, turn, range(start, start + size))
        return found

    def _place(self, number: int, turn: Turn, positions: range) -> None:
        self.sampled.update((at, (number, logp)) for at, logp in zip(positions, turn.logps, strict=False))


def first_difference(
    trainer: Sequence[int], prompt: Sequence[int], completion: Sequence[int], spell: Callable[[int], str]
) -> str | None:
    """Describe where the trainer's tokens differ from vLLM's prompt and completion, or return None if nowhere."""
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
