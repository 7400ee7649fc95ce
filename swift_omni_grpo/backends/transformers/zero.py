"""Reads DeepSpeed's sharded gradients, and makes its optimizers skip a step."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch.utils._pytree import tree_leaves

from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.guards.norms import Pair, Squares
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.versions import INSTALL_TESTED

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


def loss_scale(engine: "DeepSpeedEngine") -> float:
    """Return fp16's loss scale, or 1 in another precision."""
    return float(engine._get_optimizer_loss_scale() or 1) if engine.fp16_enabled() else 1


def gradients(engine: "DeepSpeedEngine") -> Iterator[Pair]:
    """Return each parameter with this rank's accumulated gradient: a shard, a whole copy, or if offloaded a norm."""
    optimizer = engine.optimizer
    if _is_zero(optimizer):
        return _shards(optimizer)
    if hasattr(optimizer, "fp32_groups_gradients"):  # ZeRO-1 in bf16, accumulating in fp32
        groups = zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True)
        return (pair for group in groups for pair in zip(*group, strict=False))  # the last gradient may be padding
    return ((parameter, parameter.grad) for parameter in engine.module.parameters())


def squares(engine: "DeepSpeedEngine") -> Squares:
    """Return this rank's share of the squared gradient norms, with the loss scale divided out."""
    copies = 1 if _is_zero(engine.optimizer) else engine.world_size
    return Squares.of(gradients(engine), engine.device, scale=loss_scale(engine), copies=copies)


def skip(engine: "DeepSpeedEngine", step: Callable[[], None], norm: float) -> None:
    """Run the engine's `step` without an update, so that its counters and its schedule move on as usual."""
    optimizer = engine.optimizer
    optimizer.overflow = False  # left from the last step, it would hold the schedule back
    with temporarily(optimizer, step=_dropping(optimizer) if _is_zero(optimizer) else lambda: None):
        step()
    engine._global_grad_norm = norm  # which is what the trainer logs


def _dropping(optimizer: "DeepSpeedOptimizer") -> Callable[[], None]:
    """Return a `step` that discards the gradients as ZeRO does after an overflow, but keeps the loss scale."""
    step = optimizer.step

    def overflow(*_: object, **__: object) -> None:
        optimizer.overflow = True  # from inside the step, which DeepSpeed 0.19.8 and later begin by clearing it

    def refuse(*_: object, **__: object) -> None:
        raise UpstreamError(f"This DeepSpeed was about to apply a step that must be skipped. {INSTALL_TESTED}")

    def drop() -> None:
        with temporarily(optimizer, check_overflow=overflow, _update_scale=overflow, _optimizer_step=refuse):
            step()
        optimizer.overflow = False
        # These are overwritten, not cleared, so a parameter that the next batch does not use would keep its gradient.
        flat = getattr(optimizer, "fp32_partitioned_groups_flat", None) or optimizer.single_partition_of_fp32_groups
        kept = [getattr(optimizer, "grad_partitions_flat_buffer", None), *(group.grad for group in flat)]
        for buffer in tree_leaves([kept, getattr(optimizer, "accumulated_grads_in_cpu", None)]):
            if buffer is not None:
                buffer.zero_()

    return drop


def _is_zero(optimizer: "DeepSpeedOptimizer") -> bool:
    return hasattr(optimizer, "averaged_gradients")


def _shards(optimizer: "DeepSpeedOptimizer") -> Iterator[Pair]:
    """Yield each parameter with this rank's shard of its gradient, or with that shard's norm if it is offloaded."""
    stage3 = hasattr(optimizer, "fp16_groups")
    offloaded = optimizer.offload_optimizer if stage3 else optimizer.cpu_offload
    for index, parameters in enumerate(optimizer.fp16_groups if stage3 else optimizer.params_in_partition):
        if offloaded:  # the norm of a norm is that norm
            yield from ((p, optimizer.norm_for_param_grads.get(optimizer.get_param_id(p))) for p in parameters)
        else:
            yield from zip(parameters, optimizer.averaged_gradients[index], strict=False)
