"""Lets ZeRO-3 generate with transformers at any point of its prefetch trace."""

from typing import Any

from swift_omni_grpo.utils.host import patch, wrap


@patch
def zero3_trace_before_generation() -> None:
    """To generate, TRL removes ZeRO-3's hooks and adds them anew, which renumbers the modules.

    A trace that the last pass was recording then ends in "pop from an empty deque" (TRL 0.29, DeepSpeed 0.18), so it
    is closed first. Can go when DeepSpeed keeps a module's id.
    """

    @wrap("trl.models.utils:remove_hooks")
    def _(original: Any, engine: Any) -> None:
        optimizer: Any = getattr(engine, "optimizer", None)
        if hasattr(optimizer, "parameter_offload"):
            coordinator = optimizer.parameter_offload.get_param_coordinator()
            if coordinator.is_record_trace():
                coordinator.reset_step()
        original(engine)
