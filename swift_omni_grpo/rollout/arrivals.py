"""Passes a rollout's outputs to their ranks group by group, while the servers sample the rest."""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import wait

from accelerate.utils import broadcast_object_list
from swift.infer_engine.protocol import RolloutOutput

from swift_omni_grpo.errors import ServerFault
from swift_omni_grpo.rollout.client import OnFinished
from swift_omni_grpo.utils.deadline import in_background

_ABORT = 3.0  # seconds, for the next poll of the servers and the request that aborts


class Arrivals:
    """A rollout that is sampled in the background. Every request gets one output, which may be a failure."""

    def __init__(self, generate: Callable[[OnFinished], list[RolloutOutput]] | None, own: range) -> None:
        """Start `generate`, which only rank 0 has. `own` are the positions of this rank's requests among all."""
        self.has_ended = False
        self._own, self._is_abandoned = own, False
        self._news: queue.SimpleQueue[dict[int, RolloutOutput] | None] = queue.SimpleQueue()
        self._passed: set[int] = set()
        self._running = in_background(lambda: generate(self._keep), "rollout") if generate else None
        if self._running:
            self._running.add_done_callback(lambda _: self._news.put(None))

    def poll(self, seconds: float) -> dict[int, RolloutOutput]:
        """Return this rank's new outputs by their position on it. Wait up to `seconds` for any rank's. Collective."""
        outputs, self.has_ended = broadcast_object_list([self._take(seconds)])[0]
        return {at - self._own.start: output for at, output in outputs.items() if at in self._own}

    def abandon(self) -> None:
        """Have the servers abort what they have yet to finish."""
        self._is_abandoned = True
        wait([self._running] if self._running else [], _ABORT)

    def _keep(self, finished: dict[int, list[RolloutOutput]]) -> None:
        if self._is_abandoned:
            raise ServerFault("the trainer has left this rollout")
        if finished:
            self._news.put({at: output for at, (output,) in finished.items()})

    def _take(self, seconds: float) -> tuple[dict[int, RolloutOutput], bool]:
        """Return all ranks' new outputs, and whether they are the last."""
        outputs: dict[int, RolloutOutput] = {}
        with contextlib.suppress(queue.Empty):
            while self._running:
                news = self._news.get(timeout=0 if outputs else seconds)
                if news is None:  # a group that came back before a fault keeps its completions
                    everything = dict(enumerate(self._running.result())) | outputs
                    return {at: output for at, output in everything.items() if at not in self._passed}, True
                outputs |= news
        self._passed.update(outputs)
        return outputs, False
