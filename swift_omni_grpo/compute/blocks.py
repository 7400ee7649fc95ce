"""Describes the layout of a packed row to a model's attention and recurrent layers."""

from dataclasses import dataclass

import torch

from swift_omni_grpo.compute.prefix_cache import PrefixCache

BLOCKS = "shared_prefix_blocks"  # the keyword that takes the layout through the model, and through a recomputation


@dataclass(frozen=True)
class Block:
    """The groups in a packed row that have the same prompt length and size, so that one kernel call serves them.

    The row holds all of the block's prompts, then all of its completions.
    """

    groups: int
    members: int
    prompt: int  # tokens in each prompt. If 0, the prompt is read from `cache`
    width: int  # tokens in the longest completion
    spread: torch.Tensor  # the packed completion token in each cell of a (completions x width) rectangle
    filled: torch.Tensor  # the cells that are no padding
    cache: PrefixCache | None = None  # the prefix KV cache, for a block of one group
    spans: torch.Tensor | None = None  # (groups, prompt): tokens with one number above 0 attend to each other

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the number of prompt tokens and the number of completion tokens that the block has in the row."""
        return self.groups * self.prompt, len(self.filled)

    def rectangle(self, packed: torch.Tensor) -> torch.Tensor:
        """Pad the packed completions from (tokens, ...) to (groups, members, width, ...).

        Padding is on the right, where no real token attends to it.
        """
        if len(self.spread) != len(packed):
            packed = packed.index_select(0, self.spread.to(packed.device))
        return packed.unflatten(0, (self.groups, self.members, self.width))

    def unpadded(self, cells: torch.Tensor) -> torch.Tensor:
        """Undo `rectangle`: drop the padding from (groups * members * width, ...), which leaves (tokens, ...)."""
        return cells if len(cells) == len(self.filled) else cells[self.filled.to(cells.device)]
