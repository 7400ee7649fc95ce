"""The prefix KV cache, which shares a prompt among the micro-batches that hold its group.

The first pass over the prompt stores its keys and values, or its recurrent state. Passes without the prompt read them,
and their gradients accumulate in the cache. The last backward pass takes that sum through the prompt. So each
micro-step has one ordinary backward pass, which is what DDP and ZeRO expect.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

States = tuple[torch.Tensor, ...]


class PrefixCache:
    """Holds one prompt's states for each layer and, if `trained`, the sums of their gradients."""

    def __init__(self, key: Hashable, *, trained: bool = False) -> None:
        self.key, self._trained = key, trained
        self._layers: dict[torch.nn.Module, States] = {}
        self._sums: dict[Hashable, torch.Tensor] = {}  # of gradients, in fp32
        self._random: _RandomState | None = None

    def write(self, layer: torch.nn.Module, *given: torch.Tensor) -> None:
        """Store a layer's prompt states, if they are new. Their backward pass adds the gradients summed by then."""
        if layer not in self._layers:
            self._layers[layer] = tuple(states.detach().clone() for states in given)
        for index, states in enumerate(given if self._trained and torch.is_grad_enabled() else ()):
            if states.requires_grad:
                states.register_hook(functools.partial(self._with_sum, (layer, index)))

    def _with_sum(self, key: Hashable, own: torch.Tensor) -> torch.Tensor:
        return self._sums.pop(key).add_(own).to(own.dtype) if key in self._sums else own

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

    def release(self) -> None:
        """Free the stored states, once no pass will read them."""
        self._layers = dict.fromkeys(self._layers, ())


class _RandomState:
    """A snapshot of the random generators of the CPU and of one tensor's device."""

    def __init__(self, like: torch.Tensor) -> None:
        self._kind, self._on_cpu, self._on_devices = like.device.type, torch.get_rng_state(), get_device_states(like)

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._on_devices[0]:
            set_device_states(*self._on_devices, device_type=self._kind)
