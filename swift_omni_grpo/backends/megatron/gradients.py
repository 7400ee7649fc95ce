"""Reads each parameter's gradient from Megatron's buffers, just before the optimizer's step."""

import re
from collections.abc import Iterator

import torch
from megatron.core import mpu, tensor_parallel
from megatron.core.optimizer import MegatronOptimizer

from swift_omni_grpo.guards.norms import Pair, Squares

_LAYER = re.compile(r"(?<=decoder\.layers\.)\d+")
_STAGE = 10**6  # more than any stage has parameters


def shares(model: torch.nn.Module, optimizer: MegatronOptimizer, device: torch.device) -> list[tuple[int, str, float]]:
    """Return what `Backend.gradient_shares` does, with positions and layers numbered over the whole pipeline."""
    layers = next(module for name, module in model.named_modules() if name.endswith("decoder.layers"))
    first = mpu.get_pipeline_model_parallel_rank() * _STAGE
    return [
        (first + place, _LAYER.sub(lambda index: str(layers[int(index[0])].layer_number - 1), name), share)
        for place, name, share in Squares.of(_gradients(model, optimizer), device).by_module(model)
    ]


def _gradients(model: torch.nn.Module, optimizer: MegatronOptimizer) -> Iterator[Pair]:
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    # The distributed optimizer leaves each replica a range of the summed gradient.
    ranges = {
        parameter: part._get_model_param_range_map(parameter)["param"]
        for part in parts
        for parameter in getattr(part, "model_param_gbuf_map", ())
    }
    for parameter in model.parameters():
        expert = not getattr(parameter, "allreduce", True)
        if not (expert or tensor_parallel.param_is_not_tensor_parallel_duplicate(parameter)):
            continue
        gradient = getattr(parameter, "main_grad", parameter.grad)
        if gradient is not None and parameter in ranges:
            yield parameter, gradient.view(-1)[ranges[parameter].start : ranges[parameter].end]
        elif not ranges:
            yield parameter, gradient
