"""Implements the perturbed forward pass, which rounds differently, as another implementation of the model would."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_STEP = torch.finfo(torch.bfloat16).eps


@contextlib.contextmanager
def rounding_differently(layers: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Perturb each layer's output by about its last bf16 bit, within the context. The global RNG is not used."""
    generators: dict[torch.device, torch.Generator] = {}

    def move(_layer: torch.nn.Module, _inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> Any:
        states = output[0] if isinstance(output, tuple) else output
        generator = generators.setdefault(states.device, torch.Generator(states.device).manual_seed(0))
        factors = torch.empty(states.shape, device=states.device).uniform_(1 - _STEP, 1 + _STEP, generator=generator)
        moved = factors.mul_(states).to(states.dtype)
        return (moved, *output[1:]) if isinstance(output, tuple) else moved

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(move))
        yield


def layers_of(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    """Return a decoder's layers and its final norm, whose last bit moves every logit.

    They are found by type, since families name them differently.
    """
    layers = next((module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)), ())
    return [*layers, *(child for child in decoder.children() if type(child).__name__.endswith("Norm"))]
