"""Reads a streamed data set as GRPO needs it: without end, and with each row repeated for its group."""

import itertools
from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from swift_omni_grpo.errors import DataError

if TYPE_CHECKING:
    import datasets


def endless(stream: "datasets.IterableDataset") -> Iterator[dict[str, Any]]:
    """Yield the rows of a streamed data set, epoch after epoch."""
    stream = deepcopy(stream)  # its epoch is shared with every other reader
    for epoch in itertools.count():
        stream.set_epoch(epoch)
        rows = iter(stream)
        if (first := next(rows, None)) is None:
            raise DataError("The streamed data set has no rows. Check --dataset.")
        yield first
        yield from rows


class GroupedStream(IterableDataset[dict[str, Any]]):
    """Yields rows in the order of TRL's RepeatSampler, which a stream does not get.

    Without it a group holds different prompts, whose rewards are then compared with each other.
    """

    def __init__(self, stream: "datasets.IterableDataset", prompts: int, group: int, repeats: int) -> None:
        """Set the layout: a rollout is `prompts` rows, each `group` times, and is yielded `repeats` times.

        That is once for each micro-batch.
        """
        self._stream, self._prompts, self._group, self._repeats = stream, prompts, group, repeats

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = endless(self._stream)
        while True:
            for row in list(itertools.islice(rows, self._prompts)) * self._repeats:
                yield from (deepcopy(row) for _ in range(self._group))
