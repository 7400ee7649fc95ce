"""The prefix KV cache, which shares a prompt among the micro-batches that hold its group.

The first pass over the prompt stores its keys and values, or its recurrent state, without gradients. Passes without the
prompt read them, and their gradients accumulate in the cache. The last pass holds the prompt again, and backpropagates
that sum through it. So each micro-step is one ordinary forward and backward pass, which is what DDP and ZeRO expect.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states

from swift_omni_grpo.utils.overrides import temporarily

States = tuple[torch.Tensor, ...]


class PrefixCache:
    """Holds one prompt's states for each layer and, if `trained`, the sums of their gradients."""

    def __init__(self, key: Hashable, *, trained: bool = False) -> None:
        self.key, self._trained = key, trained
        self._layers: dict[torch.nn.Module, States] = {}
        self._sums: dict[Hashable, torch.Tensor] = {}  # of gradients, in fp32
        self._outputs: dict[torch.nn.Module, tuple[Any, _RandomState]] = {}
        self._random: _RandomState | None = None

    def meet(self, layer: torch.nn.Module, *given: torch.Tensor) -> None:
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

    @contextlib.contextmanager
    def recording(self, layers: Iterable[torch.nn.Module], like: torch.Tensor) -> Iterator[None]:
        """Record each layer's output in the first pass, which is what gradient checkpointing would keep of the last."""

        def record(layer: torch.nn.Module, _inputs: object, output: object) -> None:
            self._outputs[layer] = tree_map_only(torch.Tensor, torch.clone, output), _RandomState(like)

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(record))
            yield

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Return the recorded outputs in the last forward pass, for the layers that run without gradients.

        Reentrant checkpointing runs its layers without gradients, as the first pass did, so they need not run again.
        """

        def forward(layer: torch.nn.Module, original: Callable[..., object], *args: object, **kwargs: object) -> Any:
            output, random = self._outputs.pop(layer)
            if torch.is_grad_enabled():
                return original(*args, **kwargs)
            random.restore()  # the next layer's recomputation starts from it
            return output

        self._layers = dict.fromkeys(self._layers, ())
        with contextlib.ExitStack() as stack:
            for layer in self._outputs:
                stack.enter_context(temporarily(layer, forward=functools.partial(forward, layer, layer.forward)))
            yield


class _RandomState:
    def __init__(self, like: torch.Tensor) -> None:
        self._kind, self._on_cpu, self._on_devices = like.device.type, torch.get_rng_state(), get_device_states(like)

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._on_devices[0]:
            set_device_states(*self._on_devices, device_type=self._kind)
