"""Chooses stand-ins for prompts that cannot be served, within a budget. Every rank computes the same choice."""

import random
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.utils.rows import RowFailure, prompt_key

WINDOW = 100
_DRAWS = 1000


class Replacements:
    def __init__(self, dataset: Sequence[Mapping[str, Any]], seed: int, budget: int) -> None:
        self.known: dict[str, RowFailure] = {}  # not asked for again, since a stuck one costs a whole deadline
        self._dataset, self._budget = dataset, budget
        self._random = random.Random(seed)
        self._recent: deque[bool] = deque(maxlen=WINDOW)

    def served(self) -> None:
        self._recent.append(False)

    def failed(self, key: str, row: str, failure: RowFailure) -> bool:
        """Count a prompt against the budget, once. Returns whether it is new."""
        if key in self.known:
            return False
        self.known[key] = failure
        self._recent.append(True)
        if sum(self._recent) > self._budget:
            raise DataError(
                f"{sum(self._recent)} of the last {len(self._recent)} prompts got no completion, more than "
                f"OMNI_GRPO_MAX_REPLACED={self._budget} allows. The last was {row}: {failure.reason}"
            )
        return True

    def draw(self) -> Mapping[str, Any]:
        for _ in range(_DRAWS):
            row = self._dataset[self._random.randrange(len(self._dataset))]
            if prompt_key(row) not in self.known:
                return row
        last = next(reversed(self.known.values()))
        raise DataError(f"No row of the data set can be served. The last one failed because {last.reason}")
