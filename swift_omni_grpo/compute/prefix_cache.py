"""The prefix KV cache, which shares a prompt among the micro-batches that hold its group.

The first pass over the prompt stores its keys and values, or its recurrent state, without gradients. Passes without the
prompt read them, and their gradients accumulate in the cache. The last pass holds the prompt again, and backpropagates
that sum through it. So each micro-step is one ordinary forward and backward pass, which is what DDP and ZeRO expect.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states

States = tuple[torch.Tensor, ...]


class PrefixCache:
    """Holds one prompt's states for each layer and, if `trained`, the sums of their gradients."""

    def __init__(self, key: Hashable, *, trained: bool = False, records_outputs: bool = False) -> None:
        """With `records_outputs`, the last pass takes each layer's output from the first, as `run_layer` describes."""
        self.key, self._trained, self._records_outputs = key, trained, records_outputs
        self._layers: dict[torch.nn.Module, States] = {}
        self._sums: dict[Hashable, torch.Tensor] = {}  # of gradients, in fp32
        self._outputs: dict[torch.nn.Module, tuple[Any, _RandomState]] = {}
        self._random: _RandomState | None = None

    def write(self, layer: torch.nn.Module, *given: torch.Tensor) -> None:
        """Store a layer's prompt states in the first pass, or add the summed gradients to theirs in the last pass."""
        if layer not in self._layers:
            self._layers[layer] = tuple(states.detach().clone() for states in given)
            return
        for index, states in enumerate(given):
            if states.requires_grad and (layer, index) in self._sums:
                states.register_hook(lambda own, key=(layer, index): self._sums.pop(key).add_(own).to(own.dtype))

    def read(self, layer: torch.nn.Module, dtype: torch.dtype) -> States:
        """Return a layer's stored states for a pass without the prompt. If `trained`, their gradients are summed."""
        found = tuple(states.to(dtype).detach() for states in self._layers[layer])
        for index, states in enumerate(found if self._trained else ()):
            states.requires_grad_().register_post_accumulate_grad_hook(functools.partial(self._add, (layer, index)))
        return found

    def _add(self, key: Hashable, states: Any) -> None:
        self._sums[key] = self._sums[key].add_(states.grad) if key in self._sums else states.grad.float()
        states.grad = None

    @contextlib.contextmanager
    def same_dropout(self, like: torch.Tensor) -> Iterator[None]:
        """Give the first pass and the last, which have the same inputs, the same dropout masks.

        Wrap both passes in it. `like` is any tensor on their device.
        """
        if self._random is None:
            self._random = _RandomState(like)
            yield
            return
        usual = _RandomState(like)
        self._random.restore()
        try:
            yield
        finally:
            usual.restore()

    def begin_last_pass(self) -> None:
        """Free the stored states, which no later pass reads, and stop recording the layers' outputs."""
        self._layers, self._records_outputs = dict.fromkeys(self._layers, ()), False

    def run_layer(self, layer: torch.nn.Module, forward: Callable[..., object], *args: object, **kwargs: object) -> Any:
        """Return a decoder layer's output in a pass that holds the prompt.

        Reentrant checkpointing runs the last pass's layers without gradients, as the first pass did. So the first
        records their outputs, and the last need not call `forward` until it recomputes them in the backward pass.
        """
        if layer in self._outputs:
            output, random = self._outputs.pop(layer)
            if not torch.is_grad_enabled():
                random.restore()  # the next layer's recomputation starts from it
                return output
        output = forward(*args, **kwargs)
        if self._records_outputs:
            random = _RandomState(tree_leaves(output)[0])
            self._outputs[layer] = tree_map_only(torch.Tensor, torch.clone, output), random
        return output


class _RandomState:
    """A snapshot of the random generators of the CPU and of one tensor's device."""

    def __init__(self, like: torch.Tensor) -> None:
        self._kind, self._on_cpu, self._on_devices = like.device.type, torch.get_rng_state(), get_device_states(like)

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._on_devices[0]:
            set_device_states(*self._on_devices, device_type=self._kind)
