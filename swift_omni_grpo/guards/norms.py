"""Computes each parameter's gradient norm without waiting for the device, and finds the modules with the worst."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

Pair = tuple[torch.nn.Parameter, torch.Tensor | None]


@dataclass(frozen=True)
class Squares:
    """This rank's share of each parameter's squared gradient norm, with `values` of shape (parameters,).

    The shares of all ranks add up to the whole.
    """

    parameters: list[torch.nn.Parameter]
    values: torch.Tensor

    @classmethod
    def of(cls, gradients: Iterable[Pair], device: torch.device, *, scale: float = 1, copies: int = 1) -> "Squares":
        """Compute the shares. `scale` is the loss scale, and `copies` the number of ranks with these same gradients."""
        pairs = [(parameter, _local(gradient)) for parameter, gradient in gradients if gradient is not None]
        if not pairs:
            return cls([], torch.zeros(0, device=device))
        # Offloaded DeepSpeed keeps only norms, as fp64 scalars. Half precision would overflow.
        tensors = [gradient for _, gradient in pairs]
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        norms = torch._foreach_norm(tensors, 2, dtype=dtype)
        if any(norm.device != norms[0].device for norm in norms):  # a model spread by --device_map
            norms = tuple(norm.to(device) for norm in norms)
        values = (torch.stack(norms).to(device, torch.float32) / scale).square() / copies
        return cls([parameter for parameter, _ in pairs], values)

    def by_module(self, model: torch.nn.Module) -> list[tuple[int, str, float]]:
        """Return each parameter's index in the model, its module's name and its share."""
        places = {id(p): (i, name.rpartition(".")[0] or name) for i, (name, p) in enumerate(model.named_parameters())}
        return [(*places[id(p)], value) for p, value in zip(self.parameters, self.values.tolist(), strict=True)]


def worst_modules(shares: Iterable[tuple[int, str, float]], count: int = 5) -> dict[str, float]:
    """Return the modules with the largest gradient norms, or only those with non-finite norms if there are any.

    A non-finite gradient spreads towards the input, so of those modules the last in the model comes first.
    """
    squares: defaultdict[str, float] = defaultdict(float)
    for _, name, share in sorted(shares, key=lambda share: -share[0]):
        squares[name] += share
    ranked = sorted(squares, key=lambda name: -squares[name] if math.isfinite(squares[name]) else -math.inf)
    broken = [name for name in ranked if not math.isfinite(squares[name])]
    return {name: math.sqrt(squares[name]) for name in (broken or ranked)[:count]}


def _local(gradient: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, as FSDP2's gradients are, or a plain tensor as it is."""
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient
