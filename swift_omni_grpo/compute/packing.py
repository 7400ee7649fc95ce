"""Lays a micro-batch out as one row in which each distinct prompt stands once."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from swift_omni_grpo.compute.attention import BLOCKS, Block, admit_packed_groups
from swift_omni_grpo.models import spec_by_class

_UNSCORED = -100
_WORTHWHILE = 0.8  # with more of the tokens left than this, packing costs about what it saves


@dataclass(frozen=True)
class Row:
    ids: Sequence[int]
    scored: Sequence[int]  # the positions whose log-probs are wanted
    prompt: int  # how many tokens can be shared
    media: Hashable

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int], media: Hashable, media_tokens: Collection[int]) -> "Row":
        """A prompt ends at the first scored token, or after its last media if an earlier turn is scored too."""
        scored = [position for position, label in enumerate(labels) if label != _UNSCORED]
        first = scored[0] if scored else len(ids)
        last_media = next((at for at in range(len(ids) - 1, first - 1, -1) if ids[at] in media_tokens), -1)
        return cls(ids, scored, max(first, last_media + 1), media)

    @property
    def completion(self) -> Sequence[int]:
        """What the model must read of it: the last scored token predicts nothing."""
        return self.ids[self.prompt : self.scored[-1]]


class Packing:
    """The packed row, and the way back from it. Rows share a prompt on equal tokens and equal media alone."""

    def __init__(self, rows: Sequence[Row], device: Any = "cpu") -> None:
        self._rows, self._device = rows, device
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            groups[tuple(row.ids[: row.prompt]), row.media].append(index)
        shapes: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
        for members in groups.values():
            shapes[rows[members[0]].prompt, len(members)].append(members)
        self._shapes = list(shapes.values())
        # The longest row of each group, in packed order. Its media and its positions serve the whole group.
        self.leaders = [max(group, key=lambda i: len(rows[i].ids)) for shape in self._shapes for group in shape]
        self.tokens = sum(rows[i].prompt for i in self.leaders) + sum(len(row.completion) for row in rows)

    @classmethod
    def if_worthwhile(cls, rows: Sequence[Row], stock_tokens: int, device: Any = "cpu") -> "Packing | None":
        if not all(row.scored and row.scored[0] > 0 for row in rows):
            return None
        packing = cls(rows, device)
        return packing if len(packing.leaders) < len(rows) and packing.tokens <= _WORTHWHILE * stock_tokens else None

    def lay_out(self, positions: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's inputs, given each leader's M-RoPE positions as (3, tokens)."""
        ids: list[int] = []
        places: list[torch.Tensor] = []
        sources: dict[int, list[int]] = {}  # for each row, the packed token that predicts each scored one
        self._blocks, given = [], iter(positions)
        for shape in self._shapes:
            starts = []
            for group in shape:
                row, own = self._rows[group[0]], next(given)
                starts.append((len(ids), own))
                ids += row.ids[: row.prompt]
                places.append(own[:, : row.prompt])
            for group, (start, own) in zip(shape, starts, strict=True):
                for index in group:
                    row, later = self._rows[index], len(ids) - self._rows[index].prompt
                    sources[index] = [at - 1 + (start if at <= row.prompt else later) for at in row.scored]
                    ids += row.completion
                    places.append(own[:, row.prompt : row.prompt + len(row.completion)])
            self._blocks.append(self._block(shape))
        self.targets = self._folded([row.ids[at] for row in self._rows for at in row.scored])
        predictors = self._folded(list(itertools.chain(*(sources[index] for index in range(len(self._rows))))))
        self._predictors = torch.nn.functional.pad(predictors, (0, 1))  # a scorer drops the last logits of each row
        return {
            "input_ids": torch.tensor([ids], device=self._device),
            "position_ids": torch.cat(places, 1)[:, None].to(self._device),
        }

    def _block(self, shape: list[list[int]]) -> Block:
        lengths = torch.tensor([len(self._rows[index].completion) for group in shape for index in group])
        columns = torch.arange(int(lengths.max()))
        real = columns < lengths[:, None]
        spread = ((lengths.cumsum(0) - lengths)[:, None] + columns) * real
        cells = [cell.to(self._device) for cell in (spread.flatten(), real.flatten().nonzero()[:, 0])]
        return Block(len(shape), len(shape[0]), self._rows[shape[0][0]].prompt, len(columns), *cells)

    def _folded(self, values: list[int]) -> torch.Tensor:
        """One value for each scored token, wrapped into equal lines: ms-swift's scorer saves memory line by line."""
        values += values[-1:] * (-len(values) % len(self._rows))
        return torch.tensor(values, device=self._device).view(len(self._rows), -1)

    @contextlib.contextmanager
    def running(self, model: Any) -> Iterator[None]:
        """Within it the model takes the packed row, and its logits but the last of each line predict `targets`."""
        spec = spec_by_class(model)
        admit_packed_groups(spec.language_model(model))

        def to_language_model(_module: Any, arguments: Any, options: dict[str, Any]) -> Any:
            # transformers builds no mask of its own when given one with four dimensions.
            no_mask = torch.zeros(1, 1, 1, 1, device=self._device)
            return arguments, options | {BLOCKS: self._blocks, "attention_mask": no_mask, "use_cache": False}

        def to_head(_module: Any, arguments: Any) -> Any:
            return (arguments[0].squeeze(0)[self._predictors.to(arguments[0].device)],)

        with (
            spec.language_model(model).register_forward_pre_hook(to_language_model, with_kwargs=True),
            spec.head(model).register_forward_pre_hook(to_head),
        ):
            yield

    def unfold(self, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """From the shape of `targets` to that of a (rows, columns) mask of the scored tokens."""
        return values.new_zeros(mask.shape).masked_scatter(mask, values.flatten())

    def locate(self, mask: torch.Tensor, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where among the logits these (row, column) places of the mask are."""
        ordinals = (mask.flatten().cumsum(0) - 1).view(mask.shape)[places[:, 0], places[:, 1]]
        return ordinals // self.targets.shape[1], ordinals % self.targets.shape[1]


def last_logits_only(head: torch.nn.Module, count: int) -> Any:
    """A context that gives an Omni model the `logits_to_keep` that its forward lacks."""
    return head.register_forward_pre_hook(lambda _module, arguments: (arguments[0][:, -count:],))
