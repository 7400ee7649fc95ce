"""Packs a micro-batch into one row in which each distinct prompt appears once."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from swift_omni_grpo.compute.blocks import Block
from swift_omni_grpo.compute.plan import UNSCORED, PassPlan

_WORTHWHILE = 0.8  # with more of the tokens left than this, packing costs about what it saves


@dataclass(frozen=True)
class Row:
    """One sample of a micro-batch, split into a prompt that can be shared and a completion."""

    ids: Sequence[int]
    scored: Sequence[int]  # the positions whose log-probs are wanted
    prompt: int  # how many tokens can be shared
    media: Hashable
    plain_end: bool = False  # the prompt ends in text, and has no scored token

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int], media: Hashable, media_tokens: Collection[int]) -> "Row":
        """Build a row from a sample's tokens and labels.

        The prompt ends at the first scored token, or after the last media token if an earlier turn is scored too.
        """
        scored = [position for position, label in enumerate(labels) if label != UNSCORED]
        first = scored[0] if scored else len(ids)
        last_media = next((at for at in range(len(ids) - 1, first - 1, -1) if ids[at] in media_tokens), -1)
        plain_end = first > 1 and last_media < 0 and ids[first - 1] not in media_tokens
        return cls(ids, scored, max(first, last_media + 1), media, plain_end)

    @property
    def completion(self) -> Sequence[int]:
        """Return the completion's input tokens, which omit the last scored token since it predicts nothing."""
        return self.ids[self.prompt : self.scored[-1]]


class Packing:
    """Maps a micro-batch's rows to one packed row. Rows share a prompt only if its tokens and media are equal."""

    def __init__(self, rows: Sequence[Row], device: torch.device | str = "cpu", *, cached: bool = False) -> None:
        """Group `rows` by their prompts.

        With `cached`, the rows' single prompt is shared with other micro-batches through a prefix KV cache, so its
        last token is packed with each completion.
        """
        rows = [replace(row, prompt=row.prompt - 1) for row in rows] if cached else rows
        self._rows, self._device = rows, device
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            groups[tuple(row.ids[: row.prompt]), row.media].append(index)
        shapes: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
        for members in groups.values():
            shapes[rows[members[0]].prompt, len(members)].append(members)
        self._shapes, self._cached_prompt = list(shapes.values()), next(iter(groups)) if cached else None
        # A group's leader is its longest row, whose media and positions serve the whole group.
        self._leader_of = {
            index: max(group, key=lambda member: len(rows[member].ids)) for group in groups.values() for index in group
        }
        self.leaders = [self._leader_of[group[0]] for shape in self._shapes for group in shape]  # in packed order
        self._pieces: list[tuple[int, int, int]] = []  # in packed order: a row, and the start and end of its tokens
        for (prompt, _), shape in shapes.items():
            self._pieces += [(self._leader_of[group[0]], 0, prompt) for group in shape]
            self._pieces += [(i, prompt, prompt + len(rows[i].completion)) for group in shape for i in group]
        self.tokens = sum(end - start for _, start, end in self._pieces)

    @classmethod
    def if_worthwhile(
        cls, rows: Sequence[Row], stock_tokens: int, device: torch.device | str = "cpu", group_size: int = 1
    ) -> "Packing | None":
        """Return the packing of `rows`, or None if it would save too few of the `stock_tokens` of ms-swift's layout.

        If `group_size` exceeds the number of rows, neighbouring micro-batches may hold the same prompt.
        """
        if not all(row.scored and row.scored[0] > 0 for row in rows):
            return None
        packing = cls(rows, device)
        if len(rows) < group_size and len(packing.leaders) == 1 and all(row.plain_end for row in rows):
            left = packing.tokens - rows[0].prompt * (1 - len(rows) / group_size)
            return cls(rows, device, cached=True) if left <= _WORTHWHILE * stock_tokens else None
        return packing if len(packing.leaders) < len(rows) and packing.tokens <= _WORTHWHILE * stock_tokens else None

    def lay_out(
        self, positions: Sequence[torch.Tensor], media_inputs: dict[str, Any], bidirectional: Sequence[int] = ()
    ) -> PassPlan:
        """Return the plan for a forward pass over the packed row.

        `positions` has each leader's position ids, as (tokens,) or as M-RoPE's (3, tokens), and `media_inputs` has the
        leaders' media. A run of `bidirectional` token ids attends to itself in both directions.
        """
        rows, pieces, own = self._rows, self._pieces, dict(zip(self.leaders, positions, strict=True))
        ids = [token for index, start, end in pieces for token in rows[index].ids[start:end]]
        places = [own[self._leader_of[index]][..., start:end] for index, start, end in pieces]
        ends = itertools.accumulate(end - start for _, start, end in pieces)
        shifts = {(index, start): packed - end for (index, start, end), packed in zip(pieces, ends, strict=True)}
        sources: list[int] = []  # the packed token that predicts each scored one
        for index, row in enumerate(rows):
            in_prompt, in_completion = shifts[self._leader_of[index], 0], shifts[index, row.prompt]
            sources += [at - 1 + (in_prompt if at <= row.prompt else in_completion) for at in row.scored]
        targets = torch.tensor([row.ids[at] for row in rows for at in row.scored], device=self._device)
        blocks = [self._block(shape, bidirectional) for shape in self._shapes]
        inputs = media_inputs | {
            "input_ids": torch.tensor([ids], device=self._device),
            "position_ids": torch.cat(places, -1).unsqueeze(-2).to(self._device),
        }
        return PassPlan(inputs, targets.new_tensor(sources), targets, blocks, prompt=self._cached_prompt)

    def pack(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        """Pack each row's per-token values, of shape (tokens, ...), into (1, packed tokens, ...).

        A shared prompt takes the values of its group's longest row.
        """
        return torch.cat([values[index][start:end] for index, start, end in self._pieces])[None].to(self._device)

    def _spans(self, shape: list[list[int]], bidirectional: Sequence[int]) -> torch.Tensor | None:
        """Number each run of `bidirectional` tokens in a block's prompts, as (groups, prompt), with 0 elsewhere."""
        if not bidirectional:
            return None
        prompts = torch.tensor([self._rows[group[0]].ids[: self._rows[group[0]].prompt] for group in shape])
        inside = torch.isin(prompts, torch.tensor(bidirectional))
        return (((~inside).cumsum(1) + 1) * inside).to(self._device) if inside.any() else None

    def _block(self, shape: list[list[int]], bidirectional: Sequence[int]) -> Block:
        lengths = torch.tensor([len(self._rows[index].completion) for group in shape for index in group])
        columns = torch.arange(int(lengths.max()))
        real = columns < lengths[:, None]
        spread = ((lengths.cumsum(0) - lengths)[:, None] + columns) * real
        spread, filled = spread.flatten().to(self._device), real.flatten().nonzero()[:, 0].to(self._device)
        prompt = self._rows[shape[0][0]].prompt
        return Block(len(shape), prompt, len(columns), spread, filled, self._spans(shape, bidirectional))
