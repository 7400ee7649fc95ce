"""Gated delta-rule layers over packed groups, in which each completion goes on from its prompt's state.

Two things mix tokens in such a layer: a short causal convolution, and the rule itself. Each function here runs the
layer's own `kernel` for one of them, and takes that kernel's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from swift_omni_grpo.compute.blocks import Block, after_prompt, over_blocks
from swift_omni_grpo.compute.prefix_cache import States

Kernel = Callable[..., Any]


def packed_convolution(
    blocks: Sequence[Block], mixer: Any, kernel: Kernel, x: torch.Tensor, *args: object, **options: object
) -> torch.Tensor:
    """Run the causal convolution on a packed row of shape (1, channels, tokens)."""
    reach = mixer.conv_kernel_size - 1

    def run(rows: torch.Tensor) -> torch.Tensor:
        """Convolve (rows, reach + tokens, channels), whose first inputs are only context."""
        return kernel(rows.mT, *args, **options).mT[:, reach : rows.shape[1]]

    def on_prompts(_block: Block, prompts: torch.Tensor) -> tuple[torch.Tensor, States]:
        rows = torch.nn.functional.pad(prompts, (0, 0, reach, 0))
        return run(rows), (rows[:, -reach:],)

    def on_completions(states: States, completions: torch.Tensor) -> torch.Tensor:
        return run(after_prompt(states[0], completions))

    return over_blocks(blocks, mixer.conv1d, [x.mT], x.dtype, on_prompts, on_completions).mT


def packed_delta_rule(
    blocks: Sequence[Block], mixer: torch.nn.Module, kernel: Kernel, *inputs: torch.Tensor, **options: Any
) -> tuple[torch.Tensor, None]:
    """Run the delta rule on packed queries, keys and values and the gates `g` and `beta`, each (1, tokens, ...)."""

    def run(parts: States, state: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        own = {"g": parts[3], "beta": parts[4], "initial_state": state, "output_final_state": state is None}
        return kernel(*parts[:3], **options | own)

    def on_prompts(_block: Block, *parts: torch.Tensor) -> tuple[torch.Tensor, States]:
        output, state = run(parts, None)
        return output, (state,)

    def on_completions(states: States, *parts: torch.Tensor) -> torch.Tensor:
        return run(parts, states[0].repeat_interleave(len(parts[0]) // len(states[0]), 0))[0]

    inputs += options["g"], options["beta"]
    return over_blocks(blocks, mixer, inputs, torch.float32, on_prompts, on_completions), None
