"""Keeps LoRA where ms-swift's flags put it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import resolve, wrap


@patch("peft.utils.transformers_weight_conversion:_resolve_string_target_modules", "peft 0.20", "it keeps the paths")
def scoped_lora_targets(target: str) -> bool:
    """With experts, peft cuts a pattern down to names like `q_proj`, so LoRA trains a frozen audio tower."""
    module, name = target.split(":")
    if find_spec(module) is None or not hasattr(import_module(module), name):
        return False
    matches = resolve("peft.tuners.tuners_utils:check_target_module_exists")

    @wrap(target)
    def _(original: Any, config: Any, model: Any, *args: Any, **kwargs: Any) -> set[str]:
        paths = {path for path, _ in model.named_modules() if matches(config, path)}
        return paths | (original(config, model, *args, **kwargs) - {path.rpartition(".")[2] for path in paths})

    return True
