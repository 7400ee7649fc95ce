"""Merges adapters for a sync without writing to the trainer's tensors.

ms-swift 4.6 merges in place and subtracts the update again, which in bf16 does not give the base weights back.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

_SAMPLED = 4096  # of a weight's elements


class Rounding:
    """Rounds merged weights to half precision stochastically, and measures how much of the update is lost even so.

    Rounding to the nearest value would drop most of a young update, which is smaller than a weight's last bit.
    """

    def __init__(self) -> None:
        self._sums: list[torch.Tensor] = []

    def apply(self, base: torch.Tensor, merged: torch.Tensor) -> None:
        """Round the fp32 tensor `merged`, in place, to values of the dtype of `base`."""
        if not base.is_floating_point() or base.itemsize >= merged.itemsize:
            return
        stride = base.numel() // _SAMPLED | 1  # odd, or it would stay in one column
        before = base.flatten()[::stride].float()
        update = merged.flatten()[::stride] - before
        last_bit = round(torch.finfo(base.dtype).eps / torch.finfo(torch.float32).eps)
        # Not the run's own random numbers, and the same on each rank.
        generator = torch.Generator(merged.device).manual_seed(len(self._sums))
        bits = merged.view(torch.int32)
        bits.add_(torch.empty_like(bits).random_(last_bit, generator=generator)).bitwise_and_(-last_bit)
        kept = merged.flatten()[::stride] - before
        self._sums.append(torch.stack([(update - kept) @ update, update @ update]))

    def take_share(self) -> float | None:
        """Return the share of the update since the last call that is missing, along the update's own direction."""
        sums, self._sums = self._sums, []
        lost, whole = torch.stack([one.cpu() for one in sums]).sum(0).tolist() if sums else (0, 0)
        return lost / whole if whole else None


def merged_parts(
    model: torch.nn.Module, names: Sequence[str], limit: int, rounding: Rounding | None = None
) -> Generator[list[str], None, None]:
    """Yield the parameter `names` in parts, with each part's adapters merged until the next part is asked for.

    A part's adapted layers hold merged copies of about `limit` bytes in all.
    """
    wanted, layers = set(names), []
    for prefix, layer in adapted_layers(model, ""):
        if own := [name for name, _ in layer.named_parameters(prefix) if name in wanted]:
            wanted -= set(own)
            layers.append((layer, own))
    part, size = [name for name in names if name in wanted], 0
    with contextlib.ExitStack() as copies:
        for layer, own in layers:
            size += copies.enter_context(merged(layer, rounding))
            part += own
            if size >= limit:
                yield part
                copies.close()
                part, size = [], 0
        if part:
            yield part


@contextlib.contextmanager
def keeping_4bit_weights(model: torch.nn.Module) -> Iterator[None]:
    """Give a 4-bit base its own weights back after a merge and an unmerge, each of which quantises them anew."""
    weights = {layer: layer.weight for layer in model.modules() if type(layer).__module__.startswith("bitsandbytes")}
    try:
        yield
    finally:
        for layer, weight in weights.items():
            if hasattr(weight, "quant_state"):
                layer.weight = weight


def adapted_layers(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost adapted layers with their names. The adapters of a block's experts wrap one another."""
    if isinstance(module, BaseTunerLayer):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from adapted_layers(child, f"{prefix}.{name}" if prefix else name)


@contextlib.contextmanager
def merged(layer: BaseTunerLayer, rounding: Rounding | None = None) -> Iterator[int]:
    """Give `layer` merged copies of its weights within the context, and yield their size in bytes.

    peft does the merge, so every kind of adapter works. It merges into fp32 copies, so the sum is rounded once.
    """
    originals = {parameter: parameter.data for parameter in layer.parameters()}
    adapters = {part: list(part.merged_adapters) for part in layer.modules() if isinstance(part, BaseTunerLayer)}
    try:
        with torch.no_grad():
            for parameter, data in originals.items():
                # Another dtype would cost a trained parameter the hooks by which DDP collects its gradient.
                parameter.data = data.to(data.dtype if parameter.requires_grad else torch.float32, copy=True)
            for module in adapters:
                module.merge()
            for parameter, data in originals.items():
                if rounding:
                    rounding.apply(data, parameter.data)
                parameter.data = parameter.data.to(data.dtype)
        yield sum(data.nbytes for data in originals.values())
    finally:
        for parameter, data in originals.items():
            parameter.data = data
        for module, before in adapters.items():
            module.merged_adapters[:] = before
