"""Detects gradient spikes by comparing a step's gradient norm with recent ones."""

import json
from collections import deque
from pathlib import Path

from swift_omni_grpo.errors import ConfigError

FILE = "omni_grpo_gradients.json"
_WINDOW = 50
_ENOUGH = 5  # norms before the history counts
_BEFORE_HISTORY = 100.0  # generous, yet a norm in the millions on the first step is caught
_FLOOR = 1.0  # after a stretch of KL-only norms, an ordinary one is no spike
_NEGLIGIBLE = 1e-4  # from a batch of equal rewards, which says nothing about the next


class NormHistory:
    """Keeps recent gradient norms, and derives the spike limit from them.

    The norms of skipped steps are left out, so a run that diverges cannot raise its own limit.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self.in_a_row = self.skipped = 0

    @property
    def limit(self) -> float:
        if len(self._norms) < _ENOUGH:
            return self._factor * _BEFORE_HISTORY
        high = sorted(self._norms)[int(0.9 * (len(self._norms) - 1))]
        return self._factor * max(high, _FLOOR)

    def accepts(self, norm: float) -> bool:
        """Record a step's gradient norm, and return whether it is finite and within the limit."""
        if norm <= self.limit:  # false for NaN
            if norm > _NEGLIGIBLE:
                self._norms.append(norm)
            if norm > 0:  # an empty gradient does not show that the trouble is over
                self.in_a_row = 0
            return True
        self.in_a_row += 1
        self.skipped += 1
        return False

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FILE).write_text(json.dumps({"format": 1, "norms": list(self._norms), "skipped": self.skipped}))

    def resume(self, checkpoint: Path) -> None:
        """Load the history from a checkpoint. Without the file, the history stays empty."""
        path = checkpoint / FILE
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_text())
            self._norms.extend(map(float, stored["norms"]))
            self.skipped = int(stored["skipped"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} is damaged ({error!r}). Delete it: it holds only recent norms.") from error
