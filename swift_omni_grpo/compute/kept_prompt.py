"""A prompt's keys and values, or its recurrent state, kept for the micro-batches that hold the rest of its group.

The first pass over the prompt leaves them here, without gradients. Passes without the prompt read them, and their
gradients add up here. The last pass holds the prompt again, and takes that sum back through it. So each micro-step is
one ordinary forward and backward pass, which is what DDP and ZeRO expect.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

States = tuple[torch.Tensor, ...]


class KeptPrompt:
    def __init__(self, key: Hashable, *, trained: bool = False) -> None:
        self.key, self._trained = key, trained
        self._layers: dict[torch.nn.Module, States] = {}
        self._sums: dict[Hashable, torch.Tensor] = {}  # of gradients, in fp32
        self._random: Any = None

    def meet(self, layer: torch.nn.Module, *given: torch.Tensor) -> None:
        """In a pass that holds the prompt. The second such pass is the last, and frees what it can."""
        if layer not in self._layers:
            self._layers[layer] = tuple(states.detach().clone() for states in given)
            return
        self._layers[layer] = ()
        for index, states in enumerate(given):
            if states.requires_grad and (layer, index) in self._sums:
                states.register_hook(lambda own, key=(layer, index): self._sums.pop(key).add_(own).to(own.dtype))

    def read(self, layer: torch.nn.Module, dtype: torch.dtype) -> States:
        """In a pass without it."""
        found = tuple(states.to(dtype).detach() for states in self._layers[layer])
        for index, states in enumerate(found if self._trained else ()):
            states.requires_grad_().register_post_accumulate_grad_hook(functools.partial(self._add, (layer, index)))
        return found

    def _add(self, key: Hashable, states: Any) -> None:
        self._sums[key] = self._sums[key].add_(states.grad) if key in self._sums else states.grad.float()
        states.grad = None

    @contextlib.contextmanager
    def same_dropout(self, like: torch.Tensor) -> Iterator[None]:
        """Around the first pass and the last, which have the same inputs. `like` is on their device."""
        if self._random is None:
            self._random = torch.get_rng_state(), *get_device_states(like)
            yield
            return
        on_cpu, devices, states = self._random
        kind = like.device.type
        with torch.random.fork_rng(devices, device_type=kind if devices else "cuda"):
            torch.set_rng_state(on_cpu)
            if devices:
                set_device_states(devices, states, device_type=kind)
            yield
