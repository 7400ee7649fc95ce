"""Packs a micro-batch into one row in which each distinct prompt appears once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from swift_omni_grpo.compute.blocks import Block, Bucket
from swift_omni_grpo.compute.plan import UNSCORED, PassPlan

_WORTHWHILE = 0.8  # with more of the tokens left than this, packing costs about what it saves
_LEAST_SAVED = 512  # tokens of padding, for which one more kernel call pays


@dataclass(frozen=True)
class Row:
    """One sample of a micro-batch, split into a prompt that can be shared and a completion."""

    ids: Sequence[int]
    scored: Sequence[int]  # the positions whose log-probs are wanted
    prompt: int  # how many tokens can be shared
    media: Any  # the prompt's. They are hashable
    plain_end: bool = False  # the prompt ends in text, and has no scored token
    later_media: Any = None  # the completion's, such as a tool's results
    whole: bool = False  # its last tokens are computed too, since a router loss counts them

    @classmethod
    def of(
        cls,
        ids: Sequence[int],
        labels: Sequence[int],
        media: Hashable,
        media_tokens: Collection[int],
        split: Callable[[Sequence[int]], tuple[Hashable, Hashable]] | None = None,
    ) -> "Row":
        """Build a row from a sample's tokens and labels.

        The prompt ends at the first scored token. If media follow that, `split` parts the row's into those of the
        prompt's tokens and the rest. Without it, the prompt ends after the last media token.
        """
        scored = [position for position, label in enumerate(labels) if label != UNSCORED]
        first = scored[0] if scored else len(ids)
        last_media = next((at for at in range(len(ids) - 1, first - 1, -1) if ids[at] in media_tokens), -1)
        plain_end = first > 1 and ids[first - 1] not in media_tokens
        if split and scored and first < last_media < scored[-1]:
            media, later = split(ids[:first])
            return cls(ids, scored, first, media, plain_end, later)
        return cls(ids, scored, max(first, last_media + 1), media, plain_end and last_media < 0)

    @property
    def completion(self) -> Sequence[int]:
        """Return the completion's input tokens, which omit the last scored token since it predicts nothing."""
        return self.ids[self.prompt : None if self.whole else self.scored[-1]]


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
        self._lengths = [len(row.completion) for row in rows]
        for members in groups.values():
            members.sort(key=lambda index: -self._lengths[index])
            shapes[rows[members[0]].prompt, len(members)].append(members)
        self._shapes, self._cached_prompt = list(shapes.values()), next(iter(groups)) if cached else None
        # A group's leader gives its positions to the prompt, and to every completion without media.
        self._leader_of = {
            index: max(group, key=lambda member: (not rows[member].later_media, len(rows[member].ids)))
            for group in groups.values()
            for index in group
        }
        self.leaders = [self._leader_of[group[0]] for shape in self._shapes for group in shape]  # in packed order
        self.positioned = list(dict.fromkeys([*self.leaders, *(at for at, row in enumerate(rows) if row.later_media)]))
        self._pieces: list[tuple[int, int, int]] = []  # in packed order: a row, and the start and end of its tokens
        self.media: list[Any] = []  # in packed order: each prompt's, and those of each completion that has any
        for (prompt, _), shape in shapes.items():
            members = [index for bucket in self._buckets(shape) for index in bucket]
            self._pieces += [(self._leader_of[group[0]], 0, prompt) for group in shape]
            self._pieces += [(index, prompt, prompt + self._lengths[index]) for index in members]
            self.media += [rows[group[0]].media for group in shape]
            self.media += [rows[index].later_media for index in members if rows[index].later_media]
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

        `positions` has the position ids of each row in `positioned`, as (tokens,) or as M-RoPE's (3, tokens), and
        `media_inputs` has the `media`. A run of `bidirectional` token ids attends to itself in both directions.
        """
        rows, pieces, own = self._rows, self._pieces, dict(zip(self.positioned, positions, strict=True))
        ids = [token for index, start, end in pieces for token in rows[index].ids[start:end]]
        places = [own.get(index, own[self._leader_of[index]])[..., start:end] for index, start, end in pieces]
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

        A shared prompt takes the values of its group's leader.
        """
        return torch.cat([values[index][start:end] for index, start, end in self._pieces])[None].to(self._device)

    def _spans(self, shape: list[list[int]], bidirectional: Sequence[int]) -> torch.Tensor | None:
        """Number each run of `bidirectional` tokens in a block's prompts, as (groups, prompt), with 0 elsewhere."""
        if not bidirectional:
            return None
        prompts = torch.tensor([self._rows[group[0]].ids[: self._rows[group[0]].prompt] for group in shape])
        inside = torch.isin(prompts, torch.tensor(bidirectional))
        return (((~inside).cumsum(1) + 1) * inside).to(self._device) if inside.any() else None

    def _buckets(self, shape: list[list[int]]) -> list[list[int]]:
        """Sort a block's rows into buckets by length, so that a few long completions do not make all others as wide."""
        by_rank = list(zip(*shape, strict=True))  # every group's longest, then every group's second longest
        widths, starts = [max(self._lengths[index] for index in rank) for rank in by_rank], [0]
        for at, width in enumerate(widths):
            widest = widths[starts[-1]]
            if 2 * width <= widest and (widest - width) * (len(widths) - at) * len(shape) >= _LEAST_SAVED:
                starts.append(at)
        bounds = itertools.pairwise([*starts, len(widths)])
        return [[index for group in shape for index in group[start:end]] for start, end in bounds]

    def _block(self, shape: list[list[int]], bidirectional: Sequence[int]) -> Block:
        lengths = [[self._lengths[index] for index in bucket] for bucket in self._buckets(shape)]
        buckets = [Bucket.of(own, self._device) for own in lengths if any(own)]
        return Block(len(shape), self._rows[shape[0][0]].prompt, buckets, self._spans(shape, bidirectional))
