"""Describes the layout of a packed row, and runs a layer that mixes tokens over its prompts and completions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from swift_omni_grpo.compute.prefix_cache import PrefixCache, States

BLOCKS = "shared_prefix_blocks"  # the keyword that takes the layout through the model, and through a recomputation


@dataclass(frozen=True)
class Bucket:
    """Completions of similar length, equally many from each of a block's groups, which one kernel call serves."""

    width: int  # tokens in the longest
    spread: torch.Tensor  # the packed token in each cell of a (completions x width) rectangle
    filled: torch.Tensor  # the cells that are no padding

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str) -> "Bucket":
        """Return the bucket of packed completions with these lengths."""
        sizes, columns = torch.tensor(lengths), torch.arange(max(lengths))
        real = columns < sizes[:, None]
        spread = ((sizes.cumsum(0) - sizes)[:, None] + columns) * real
        return cls(len(columns), spread.flatten().to(device), real.flatten().nonzero()[:, 0].to(device))

    def padded(self, packed: torch.Tensor) -> torch.Tensor:
        """Pad the packed completions from (tokens, ...) to (completions, width, ...).

        Padding is on the right, where no real token attends to it.
        """
        if len(self.spread) != len(packed):
            packed = packed.index_select(0, self.spread.to(packed.device))
        return packed.unflatten(0, (-1, self.width))

    def unpadded(self, padded: torch.Tensor) -> torch.Tensor:
        """Undo `padded`: drop the padding from (completions, width, ...), which leaves (tokens, ...)."""
        cells = padded.flatten(0, 1)
        return cells if len(cells) == len(self.filled) else cells[self.filled.to(cells.device)]


@dataclass(frozen=True)
class Block:
    """The groups in a packed row that have the same prompt length and size, so that one kernel call serves the prompts.

    The row holds all of the block's prompts, then its completions bucket by bucket.
    """

    groups: int
    prompt: int  # tokens in each prompt. If 0, the prompt is read from `cache`
    buckets: Sequence[Bucket]
    spans: torch.Tensor | None = None  # (groups, prompt): tokens with one number above 0 attend to each other
    cache: PrefixCache | None = None  # the prefix KV cache, for a block of one group

    @property
    def group_size(self) -> int:
        """Return how many completions follow each prompt. One that has no input token is not counted."""
        return sum(len(bucket.spread) // bucket.width for bucket in self.buckets) // self.groups

    def counts(self) -> list[int]:
        """Return how many rows each of the block's packed tokens stands for."""
        return [self.group_size] * (self.groups * self.prompt) + [1] * sum(len(one.filled) for one in self.buckets)


def over_blocks(
    blocks: Sequence[Block],
    layer: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    state_dtype: torch.dtype,
    on_prompts: Callable[..., tuple[torch.Tensor, States]],
    on_completions: Callable[..., torch.Tensor],
) -> torch.Tensor:
    """Return a layer's output for a packed row. It and each of the `inputs` are (1, tokens, ...).

    `on_prompts(block, *inputs)` gets (groups, prompt, ...). It returns its output, and the states from which the
    completions go on, such as keys and values. `on_completions(states, *inputs)` gets (completions, width, ...).
    """
    sizes = [size for one in blocks for size in (one.groups * one.prompt, *(len(b.filled) for b in one.buckets))]
    pieces, outputs = zip(*(one.squeeze(0).split(sizes) for one in inputs), strict=True), []
    for block in blocks:
        prompts = next(pieces)
        if block.cache and not block.prompt:
            states = block.cache.read(layer, state_dtype)
        else:
            output, states = on_prompts(block, *(one.unflatten(0, (block.groups, -1)) for one in prompts))
            outputs.append(output.flatten(0, 1))
            if block.cache:
                block.cache.write(layer, *states)
        outputs += [one.unpadded(on_completions(states, *map(one.padded, next(pieces)))) for one in block.buckets]
    return torch.cat(outputs)[None]


def after_prompt(prompts: torch.Tensor, completions: torch.Tensor) -> torch.Tensor:
    """Join (groups, prompt, ...) and (completions, width, ...) into (completions, prompt + width, ...)."""
    by_group = completions.unflatten(0, (len(prompts), -1))
    return torch.cat([prompts[:, None].expand(-1, by_group.shape[1], *prompts.shape[1:]), by_group], 2).flatten(0, 1)
