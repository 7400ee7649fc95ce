"""Decides whether vLLM serves a LoRA adapter unmerged, where the user has not set --vllm_enable_lora.

Merged into half precision, most of a young update is smaller than a weight's last bit.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

from swift_omni_grpo.models import spec_of
from swift_omni_grpo.models.spec import class_name, read_config
from swift_omni_grpo.utils.recipe import given_flags
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.arguments import BaseArguments

RANK = "SWIFT_OMNI_GRPO_LORA_RANK"  # tells a recipe's server of the trainer's plain adapter
# ms-swift's defaults. With them an adapter is on the language model's linear layers, and nothing else is trained.
_PLAIN = {
    "tuner_type": "lora", "tuner_backend": "peft", "use_swift_lora": False, "target_modules": ["all-linear"],
    "target_regex": None, "target_parameters": None, "modules_to_save": [], "new_special_tokens": [],
    "use_dora": False, "lora_bias": "none", "freeze_vit": True, "freeze_aligner": True, "freeze_llm": False,
    "trainable_parameters": [], "trainable_parameters_regex": None, "quant_method": None, "adapters": [],
}  # fmt: skip


def plain_rank(flags: Mapping[str, Any]) -> int | None:
    """Return the rank of the adapter that a trainer's flags describe, or None unless vLLM can serve all of it."""
    is_plain = all(flags.get(name) in (None, usual) or [flags[name]] == usual for name, usual in _PLAIN.items())
    rank = str(flags.get("lora_rank", 8))
    return int(rank) if is_plain and rank.isdecimal() and flags.get("rlhf_type") == "grpo" else None


def serve_unmerged(args: "BaseArguments", *, serves: bool) -> None:
    """Turn vllm_enable_lora on for a colocated engine or a recipe's server, if vLLM can take the adapter."""
    rank = int(os.environ.get(RANK, "0")) if serves else plain_rank(vars(args))
    if not rank or "vllm_enable_lora" in given_flags() or not _takes_adapters(args):
        return
    sizes = [size for size in get_args(resolve("vllm.config.lora:MaxLoRARanks")) if size >= rank]
    if serves and sizes:
        args.vllm_enable_lora, args.vllm_max_lora_rank = True, max(sizes[0], args.vllm_max_lora_rank)
    elif rank in sizes:  # ms-swift sets a colocated engine up for this very rank
        args.vllm_enable_lora = True


def _takes_adapters(args: "BaseArguments") -> bool:
    """Say whether the model is in half precision, and of a kind for which vLLM's adapters have run."""
    info = args.model_info
    is_known = spec_of(args).fits_vllm or not args.model_meta.is_multimodal
    if args.torch_dtype.itemsize > 2 or info.quant_method or info.is_moe_model or not is_known:
        return False
    served = resolve("vllm:ModelRegistry").models.get(class_name(read_config(args.model_dir)))
    return bool(served) and getattr(served.load_model_cls(), "supports_lora", False)
