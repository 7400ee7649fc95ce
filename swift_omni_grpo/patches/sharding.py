"""Fixes loading, generation and the towers' passes for a model whose weights ZeRO-3 or FSDP shards."""

import re
import sys
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from transformers import PreTrainedModel

_LOAD = "transformers.modeling_utils:_load_state_dict_into_zero3_model"
_EXPERTS = re.compile(r".*\.experts\.")


@wrapping(_LOAD, "transformers 5.12, 5.19", "it loads by layer")
def experts_by_layer(original: Original, model: "PreTrainedModel", state_dict: dict[str, Any], *args: object) -> Any:
    """Under ZeRO-3 every rank fuses all layers' experts in CPU memory at once: 58 GB for Qwen3-Omni.

    The checkpoint itself is mapped from its files, which the ranks share.
    """
    parts: dict[str, dict[str, Any]] = {"": {}}
    for name, tensor in state_dict.items():
        layer = found[0] if (found := _EXPERTS.match(name)) else ""
        parts.setdefault(layer, {})[name] = tensor
    errors, missing = zip(*(original(model, parts[layer], *args) for layer in sorted(parts)), strict=True)
    return [error for part in errors for error in part], set.intersection(*missing)


@wrapping("trl.models.utils:remove_hooks", "TRL 0.29, DeepSpeed 0.18", "a module keeps its id", "huggingface/trl#4899")
def zero3_trace_before_generation(original: Original, engine: "DeepSpeedEngine") -> None:
    """To generate, TRL adds ZeRO-3's hooks anew, and a trace being recorded ends in "pop from an empty deque"."""
    optimizer: Any = getattr(engine, "optimizer", None)
    if hasattr(optimizer, "parameter_offload"):
        coordinator = optimizer.parameter_offload.get_param_coordinator()
        if coordinator.is_record_trace():
            coordinator.reset_step()  # closed first, since the new hooks renumber the modules
    original(engine)


@patch("swift.utils:is_deepspeed_enabled", "ms-swift 4.6", "its dummy passes cover FSDP")
def towers_under_fsdp(target: str) -> None:
    """Without some kind of media, a rank runs that tower on a dummy only under DeepSpeed, so FSDP's ranks diverge."""
    stock = resolve(target)
    for name, module in list(sys.modules.items()):
        is_of_a_model = name.startswith(("swift.model.models.", "swift.template.templates."))
        if is_of_a_model and vars(module).get("is_deepspeed_enabled") is stock:
            vars(module)["is_deepspeed_enabled"] = lambda: True
