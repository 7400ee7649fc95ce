"""Compares what vLLM saw in each turn with what the trainer is about to learn from."""

from collections.abc import Callable, Sequence
from itertools import groupby

from swift_omni_grpo.records import Turn

_CONTEXT = 40
_RUNS = 6


class Alignment:
    """The positions of vLLM's turns among a sample's tokens. Turns count from 1."""

    def __init__(self, ids: list[int], labels: Sequence[int], turns: Sequence[Turn]) -> None:
        """Locate each of vLLM's `turns` in the trainer's token `ids`."""
        self.trained = [at for at, label in enumerate(labels) if label != -100]  # the positions that the loss covers
        self.sampled: dict[int, tuple[int, float | None]] = {}  # by position: the turn, and vLLM's log-prob
        self.misplaced: list[int] = []  # turns that follow other tokens than in vLLM
        self.absent: list[int] = []  # a scheduler has dropped or rewritten them
        others = []
        for number, turn in enumerate(turns, 1):
            if (end := turn.agrees_until(ids)) > len(turn.prompt):  # a scheduler may have cut it short
                self._place(number, turn, range(len(turn.prompt), end))
            else:
                others.append((number, turn))
        for number, turn in others:
            size, free = len(turn.sampled), (at for at in self.trained if at not in self.sampled)
            start = next((at for at in free if size and ids[at : at + size] == turn.sampled), None)
            (self.absent if start is None else self.misplaced).append(number)
            if start is not None:
                self._place(number, turn, range(start, start + size))

    def _place(self, number: int, turn: Turn, positions: range) -> None:
        self.sampled.update((at, (number, logp)) for at, logp in zip(positions, turn.logps, strict=False))


def first_difference(trainer: list[int], turn: Turn, spell: Callable[[int], str]) -> str | None:
    """Describe where the trainer's tokens differ from a turn's prompt and completion, or return None if nowhere."""
    rollout, at = turn.prompt + turn.sampled, turn.agrees_until(trainer)
    if at == len(rollout):
        return None
    return (
        f"they part at token {at} (vLLM's prompt has {len(turn.prompt)})\n"
        f"  both:    {_runs(rollout[max(at - _CONTEXT, 0) : at], spell, last=True)}\n"
        f"  trainer: {_runs(trainer[at:], spell)}\n"
        f"  vLLM:    {_runs(rollout[at:], spell)}"
    )


def _runs(tokens: Sequence[int], spell: Callable[[int], str], *, last: bool = False) -> str:
    runs = [(token, sum(1 for _ in run)) for token, run in groupby(tokens)]
    shown = runs[-_RUNS:] if last else runs[:_RUNS]
    return " ".join(repr(spell(token)) + (f" x{count}" if count > 1 else "") for token, count in shown) or "(end)"
