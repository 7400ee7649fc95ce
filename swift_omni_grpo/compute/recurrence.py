"""Gated delta-rule layers over packed groups, in which each completion goes on from its prompt's state.

Two things mix tokens in such a layer: a short causal convolution, and the rule itself. The layer's own forward runs
with those two wrapped, so its kernels and ZeRO-3's collectives are the usual ones.
"""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from swift_omni_grpo.compute.blocks import BLOCKS, Block
from swift_omni_grpo.errors import HostError

_running: ContextVar["SharedRecurrence | None"] = ContextVar("running", default=None)  # a layer with a packed row


class SharedRecurrence:
    """Makes one decoder layer's delta rule follow a packed layout. Calls without a layout are unchanged."""

    def __init__(self, layer: Any) -> None:
        self._mixer, self._forward = layer.linear_attn, layer.linear_attn.forward
        self._blocks: Sequence[Block] | None = None
        self._calls = 0
        layer.register_forward_pre_hook(self, with_kwargs=True)  # ms-swift drops keywords on the way to the mixer
        self._mixer.forward = self._run
        packed: tuple[Callable[..., Any], ...] = SharedRecurrence._convolve, SharedRecurrence._recur
        for (owner, name), method in zip(_kernels(self._mixer), packed, strict=True):
            if not isinstance(getattr(owner, name), _Kernel):
                setattr(owner, name, _Kernel(getattr(owner, name), method))

    def __call__(self, _layer: torch.nn.Module, _arguments: object, options: dict[str, Any]) -> None:
        self._blocks = options.get(BLOCKS)

    def _run(self, *args: object, **options: object) -> Any:
        if self._blocks is None:
            return self._forward(*args, **options)
        options = {name: value for name, value in options.items() if name != BLOCKS} | {"attention_mask": None}
        self._calls, token = 0, _running.set(self)
        try:
            output = self._forward(*args, **options)
        finally:
            _running.reset(token)
        if self._calls != 2:
            raise HostError(
                f"{type(self._mixer).__name__} does not call transformers' kernels, so its state cannot be shared. "
                "Set OMNI_GRPO_SHARED_PREFIX=false."
            )
        return output

    def _convolve(
        self, original: Callable[..., Any], x: torch.Tensor, *args: object, **options: object
    ) -> torch.Tensor:
        """Run the causal convolution on a packed row of shape (1, channels, tokens).

        Each sequence is prefixed with the inputs that precede it, and all of them run as one row.
        """
        self._calls += 1
        blocks, key, reach = self._blocks or (), self._mixer.conv1d, self._mixer.conv_kernel_size - 1
        pieces = x[0].T.split([size for block in blocks for size in block.sizes])
        padded: list[tuple[torch.Tensor, Block | None]] = []
        for block, prompts, completions in zip(blocks, pieces[::2], pieces[1::2], strict=True):
            if block.cache and not block.prompt:
                (tails,) = block.cache.read(key, x.dtype)
            else:
                prompts = torch.nn.functional.pad(prompts.unflatten(0, (block.groups, -1)), (0, 0, reach, 0))
                tails = prompts[:, -reach:]
                padded.append((prompts, None))
                if block.cache:
                    block.cache.write(key, tails)
            if block.width:
                own = block.rectangle(completions).flatten(0, 1)
                padded.append((torch.cat([tails.repeat_interleave(block.members, 0), own], 1), block))
        row = torch.cat([rows.flatten(0, 1) for rows, _ in padded])
        results = original(row.T[None], *args, **options)[0].T[: len(row)]
        outputs = []
        for result, (rows, of) in zip(results.split([r.shape[:2].numel() for r, _ in padded]), padded, strict=True):
            result = result.unflatten(0, rows.shape[:2])[:, reach:].flatten(0, 1)
            outputs.append(of.unpadded(result) if of else result)
        return torch.cat(outputs).T[None]

    def _recur(
        self,
        original: Callable[..., Any],
        *inputs: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        **options: object,
    ) -> Any:
        """Run the delta rule on packed queries, keys, values and gates, each (1, tokens, heads, ...)."""
        self._calls += 1
        blocks, outputs = self._blocks or (), []
        pieces = [one[0].split([size for block in blocks for size in block.sizes]) for one in (*inputs, g, beta)]

        def run(parts: list[torch.Tensor], state: torch.Tensor | None) -> Any:
            ends = {"initial_state": state, "output_final_state": state is None}
            return original(*parts[:3], g=parts[3], beta=parts[4], **options | ends)

        for index, block in enumerate(blocks):
            if block.cache and not block.prompt:
                (states,) = block.cache.read(self._mixer, torch.float32)
            else:
                output, states = run([piece[2 * index].unflatten(0, (block.groups, -1)) for piece in pieces], None)
                outputs.append(output.flatten(0, 1))
                if block.cache:
                    block.cache.write(self._mixer, states)
            if block.width:
                own = [block.rectangle(piece[2 * index + 1]).flatten(0, 1) for piece in pieces]
                output, _ = run(own, states.repeat_interleave(block.members, 0))
                outputs.append(block.unpadded(output.flatten(0, 1)))
        return torch.cat(outputs)[None], None


@dataclass(frozen=True)
class _Kernel:
    """One of transformers' kernels, which goes through `packed` while a layer runs on a packed row.

    A layer passes no keyword of ours to its kernels, and in transformers 5.19 all layers share them.
    """

    original: Callable[..., Any]
    packed: Callable[..., Any]

    def __call__(self, *args: object, **options: object) -> Any:
        layer = _running.get()
        return self.packed(layer, self.original, *args, **options) if layer else self.original(*args, **options)


def _kernels(mixer: Any) -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Return the (owner, attribute) of the convolution and of the delta rule.

    The owner is the layer in transformers 5.12, and its Python module in 5.19.
    """
    if not hasattr(mixer, "chunk_gated_delta_rule"):
        file = sys.modules[type(mixer).__module__]
        return (file, "causal_conv1d_fn"), (file, "torch_chunk_gated_delta_rule")
    convolution = (mixer, "causal_conv1d_fn") if mixer.causal_conv1d_fn else (mixer.conv1d, "forward")
    return convolution, (mixer, "chunk_gated_delta_rule")
