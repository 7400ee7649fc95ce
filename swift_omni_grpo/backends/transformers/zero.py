"""Where each of DeepSpeed's optimizers keeps its gradients just before a step, and how to make it drop them."""

from collections.abc import Callable, Iterator
from typing import Any

from swift_omni_grpo.guards.norms import Pair, Squares
from swift_omni_grpo.utils.overrides import temporarily


def loss_scale(engine: Any) -> float:
    return float(engine._get_optimizer_loss_scale() or 1) if engine.fp16_enabled() else 1


def lowers_its_scale(engine: Any) -> bool:
    return engine.fp16_enabled() and engine.dynamic_loss_scale()


def squares(engine: Any) -> Squares:
    optimizer, scale = engine.optimizer, loss_scale(engine)
    if _is_zero(optimizer):
        return Squares.of(_shards(optimizer), engine.device, scale=scale)
    whole: Iterator[Pair] = ((parameter, parameter.grad) for parameter in engine.module.parameters())
    if hasattr(optimizer, "fp32_groups_gradients"):  # ZeRO-1 in bf16, accumulating in fp32
        groups = zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True)
        whole = (pair for group in groups for pair in zip(*group, strict=False))  # the last gradient may be padding
    return Squares.of(whole, engine.device, scale=scale, copies=engine.world_size)


def skip(engine: Any, step: Callable[[], None], norm: float) -> None:
    """Run the engine's `step` without an update, so that its counters and its schedule move on as usual."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "_global_grad_norm"):
        optimizer._global_grad_norm = norm  # which is what the trainer logs
    optimizer.overflow = False  # left from the last step, it would hold the schedule back
    with temporarily(optimizer, step=_dropping(optimizer) if _is_zero(optimizer) else lambda: None):
        step()


def _dropping(optimizer: Any) -> Callable[[], None]:
    """ZeRO's own way out of an overflow, but with the loss scale left alone."""
    step = optimizer.step

    def drop() -> None:
        with temporarily(optimizer, overflow=True, check_overflow=lambda *_, **__: None, _update_scale=lambda _: None):
            step()
        # These are overwritten, not cleared, so a parameter that the next batch does not use would keep its gradient.
        flat = getattr(optimizer, "fp32_partitioned_groups_flat", None) or optimizer.single_partition_of_fp32_groups
        kept = [getattr(optimizer, "grad_partitions_flat_buffer", None), *(group.grad for group in flat)]
        for buffer in (*kept, *getattr(optimizer, "accumulated_grads_in_cpu", {}).values()):
            if buffer is not None:
                buffer.zero_()

    return drop


def _is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "averaged_gradients")


def _shards(optimizer: Any) -> Iterator[Pair]:
    stage3 = hasattr(optimizer, "fp16_groups")
    offloaded = optimizer.offload_optimizer if stage3 else optimizer.cpu_offload
    for index, parameters in enumerate(optimizer.fp16_groups if stage3 else optimizer.params_in_partition):
        if offloaded:  # the norm of a norm is that norm
            yield from ((p, optimizer.norm_for_param_grads.get(optimizer.get_param_id(p))) for p in parameters)
        else:
            yield from zip(parameters, optimizer.averaged_gradients[index], strict=False)
