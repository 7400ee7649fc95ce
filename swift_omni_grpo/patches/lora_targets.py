"""Keeps LoRA where ms-swift's flags put it."""

from typing import TYPE_CHECKING

from swift_omni_grpo.patches import Original, wrapping
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel


@wrapping("peft.utils.transformers_weight_conversion:_resolve_string_target_modules", "peft 0.20", "it keeps the paths")
def scoped_lora_targets(original: Original, config: "PeftConfig", model: "PreTrainedModel", *args: object) -> set[str]:
    """With experts, peft cuts a pattern down to names like `q_proj`, so LoRA trains a frozen audio tower."""
    matches = resolve("peft.tuners.tuners_utils:check_target_module_exists")
    paths = {path for path, _ in model.named_modules() if matches(config, path)}
    return paths | (original(config, model, *args) - {path.rpartition(".")[2] for path in paths})
