"""Chooses replacements for prompts that cannot be served, within a budget. Every rank makes the same choice."""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rollout.stream import endless
from swift_omni_grpo.utils.rows import RowFailure, prompt_key

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

WINDOW = 100
_DRAWS = 1000


class Replacements:
    """Draws replacement rows, and raises when more than `budget` of the last `WINDOW` prompts have failed."""

    def __init__(self, dataset: "Dataset | IterableDataset", seed: int, budget: int) -> None:
        self.known: dict[str, RowFailure] = {}  # not asked for again, since a stuck one costs a whole deadline
        self._rows = _at_random(dataset, seed) if isinstance(dataset, Sized) else endless(dataset)
        self._budget = budget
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
        """Return the next replacement row that is not known to fail."""
        for row in itertools.islice(self._rows, _DRAWS):
            if prompt_key(row) not in self.known:
                return row
        last = next(reversed(self.known.values()))
        raise DataError(f"No row of the data set can be served. The last one failed because {last.reason}")


def _at_random(dataset: "Dataset", seed: int) -> Iterator[Mapping[str, Any]]:
    generator = random.Random(seed)
    while True:
        yield dataset[generator.randrange(len(dataset))]
