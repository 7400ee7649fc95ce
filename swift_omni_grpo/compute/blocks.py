"""The layout of a packed row, as a model's layers need it."""

from dataclasses import dataclass

import torch

from swift_omni_grpo.compute.prefix_cache import PrefixCache

BLOCKS = "shared_prefix_blocks"  # the keyword that takes the layout through the model, and through a recomputation


@dataclass(frozen=True)
class Block:
    """Groups of one shape, which one kernel call serves. Packed as all their prompts, then all their completions."""

    groups: int
    members: int
    prompt: int  # tokens in each prompt. With none, `kept` has the prompt
    width: int  # tokens in the longest completion
    spread: torch.Tensor  # the packed completion token in each cell of a (completions x width) rectangle
    filled: torch.Tensor  # the cells that are no padding
    kept: PrefixCache | None = None  # for a block of one group
    spans: torch.Tensor | None = None  # (groups, prompt): tokens with one number above 0 attend to each other

    @property
    def sizes(self) -> tuple[int, int]:
        return self.groups * self.prompt, len(self.filled)

    def rectangle(self, packed: torch.Tensor) -> torch.Tensor:
        """Completions as (groups, members, width, ...). Padding comes last in each, where no real token sees it."""
        if len(self.spread) != len(packed):
            packed = packed.index_select(0, self.spread.to(packed.device))
        return packed.unflatten(0, (self.groups, self.members, self.width))

    def unpadded(self, cells: torch.Tensor) -> torch.Tensor:
        """The way back, from a flattened rectangle."""
        return cells if len(cells) == len(self.filled) else cells[self.filled.to(cells.device)]
