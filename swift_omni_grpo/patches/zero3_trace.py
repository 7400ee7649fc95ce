"""Lets ZeRO-3 generate with transformers at any point of its prefetch trace."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


@patch("trl.models.utils:remove_hooks", "TRL 0.29, DeepSpeed 0.18", "a module keeps its id", "huggingface/trl#4899")
def zero3_trace_before_generation(target: str) -> None:
    """To generate, TRL adds ZeRO-3's hooks anew, and a trace being recorded ends in "pop from an empty deque"."""

    @wrap(target)
    def _(original: Callable[..., None], engine: "DeepSpeedEngine") -> None:
        optimizer: Any = getattr(engine, "optimizer", None)
        if hasattr(optimizer, "parameter_offload"):
            coordinator = optimizer.parameter_offload.get_param_coordinator()
            if coordinator.is_record_trace():
                coordinator.reset_step()  # closed first, since the new hooks renumber the modules
        original(engine)
