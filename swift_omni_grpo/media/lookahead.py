"""Reads a data sampler one batch ahead, without changing what it yields."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

Pairs = deque[tuple[list[int], list[int]]]


class Lookahead:
    """Wraps a sampler, and appends each batch's indices with those of the next batch to `pairs`.

    The sampler yields each batch `repeats` times in a row.
    """

    def __init__(self, sampler: Any, batch_size: int, repeats: int, pairs: Pairs) -> None:
        self._sampler, self._size, self._repeats, self._pairs = sampler, batch_size, repeats, pairs

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self._sampler)
        block = list(itertools.islice(indices, self._size * self._repeats))
        while block:
            following = list(itertools.islice(indices, self._size * self._repeats))
            self._pairs.append((_flat(block[: self._size]), _flat(following[: self._size])))
            yield from block
            block = following

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._sampler, name)  # accelerate looks for its generator and set_epoch


def _flat(items: list[Any]) -> list[int]:
    """Flatten a sampler's items to indices. Megatron's sampler yields a list for each micro-batch."""
    return [index for item in items for index in (item if isinstance(item, list) else [item])]
