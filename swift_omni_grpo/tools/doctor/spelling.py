"""Finds the mistakes that show in a recipe's text, even where ms-swift cannot be imported."""

import difflib
import json
import os
from collections import Counter
from typing import Any, Literal

import yaml

from swift_omni_grpo.models import SPECS
from swift_omni_grpo.server.from_recipe import DEVICES
from swift_omni_grpo.tools.doctor.findings import Findings, error, warning
from swift_omni_grpo.utils.recipe import Recipe

Command = Literal["swift rlhf", "swift rollout", "megatron rlhf"]

# ms-swift 3's spellings, with today's.
_KEYS = {
    "train_type": "tuner_type",
    "sft_type": "tuner_type",
    "model_id_or_path": "model",
    "gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "tensor_parallel_size": "vllm_tensor_parallel_size",
    "data_parallel_size": "vllm_data_parallel_size",
    "limit_mm_per_prompt": "vllm_limit_mm_per_prompt",
    "enforce_eager": "vllm_enforce_eager",
    "use_async_engine": "vllm_use_async_engine",
}
_MEGATRON_KEYS = {
    "load": "mcore_model",
    "adapter_load": "mcore_adapter",
    "save": "output_dir",
    "max_epochs": "num_train_epochs",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "log_interval": "logging_steps",
    "num_workers": "dataloader_num_workers",
}
_MODEL_TYPES = {old: spec.model_types[0] for spec in SPECS for old in spec.old_model_types}
_ONLY_MEGATRON = {
    "micro_batch_size", "global_batch_size", "tensor_model_parallel_size", "pipeline_model_parallel_size",
    "expert_model_parallel_size", "context_parallel_size", "mcore_model", "train_iters", "recompute_granularity",
}  # fmt: skip
_ONLY_TRAINERS = {"rlhf_type", "dataset", "reward_funcs", "num_generations", "output_dir", "learning_rate"}
_VARIABLES = (
    "USE_AUDIO_IN_VIDEO", "ENABLE_AUDIO_OUTPUT", "FPS", "FPS_MIN_FRAMES", "FPS_MAX_FRAMES", "SAMPLING_RATE",
    "IMAGE_MIN_TOKEN_NUM", "IMAGE_MAX_TOKEN_NUM", "VIDEO_MIN_TOKEN_NUM", "VIDEO_MAX_TOKEN_NUM", "MIN_PIXELS",
    "MAX_PIXELS", "VIDEO_MIN_PIXELS", "VIDEO_MAX_PIXELS", "VIDEO_TOTAL_PIXELS", "ROOT_IMAGE_DIR", "NPROC_PER_NODE",
    "NNODES", "NODE_RANK", "CUDA_VISIBLE_DEVICES",
)  # fmt: skip
_NARROWED = ("CUDA_VISIBLE_DEVICES", "no_proxy")  # by `omni-grpo train`, beside a server


def command_of(recipe: Recipe) -> Command:
    """Return the command that a recipe is for. A recipe does not name it, so its keys must tell."""
    keys = set(recipe.values)
    if len(keys & _ONLY_MEGATRON) > ("per_device_train_batch_size" in keys):
        return "megatron rlhf"
    return "swift rlhf" if keys & _ONLY_TRAINERS else "swift rollout"


def respelled(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's values in ms-swift 4's spelling, so that one old key hides no other finding."""
    names = _renamed(recipe)
    values = {names.get(key, key): value for key, value in recipe.values.items() if not _is_variable(key)}
    if "model_type" in values:
        values["model_type"] = _MODEL_TYPES.get(str(values["model_type"]), values["model_type"])
    return values


def check_spelling(recipe: Recipe) -> Findings:
    """Yield the recipe's outdated, misplaced and repeated keys, and the mistakes in its ENV block."""
    for old, new in _renamed(recipe).items():
        if old in recipe.values:
            yield error("old-spelling", f"{old} is ms-swift 3's spelling, which ms-swift 4 refuses.", f"Write {new}.")
    if new := _MODEL_TYPES.get(old := str(recipe.values.get("model_type")), ""):
        yield error("old-spelling", f"model_type {old} is ms-swift 3's spelling.", f"Write model_type: {new}.")
    for key in filter(_is_variable, recipe.values):
        yield error("unknown-key", f"{key} is an environment variable, not a flag.", "Indent it under `ENV:`.")
    for key in _repeated(recipe):
        yield warning("repeated-key", f"{key} is given more than once, and only the last counts.", "Keep one.")
    for name, value in recipe.env.items():
        yield from _check_variable(name, value, narrowed=DEVICES in recipe.environ and name in _NARROWED)


def _renamed(recipe: Recipe) -> dict[str, str]:
    return _KEYS | (_MEGATRON_KEYS if command_of(recipe) == "megatron rlhf" else {})


def _is_variable(key: str) -> bool:
    return key in _VARIABLES or key.startswith("OMNI_GRPO_")


def _check_variable(name: str, value: str, *, narrowed: bool) -> Findings:
    if os.environ.get(name, value).lower() != value.lower() and not narrowed:
        yield warning(
            "shell-wins",
            f"{name} is set to another value in the shell, which beats the recipe's ENV.",
            f"Run `unset {name}`, or take it out of the recipe.",
        )
    elif value == "None" or (name == "CUDA_VISIBLE_DEVICES" and value.startswith("[")):
        yield error("bad-value", f"ENV sets {name} to the text {value!r}.", "Give it one plain value, or remove it.")
    if name not in _VARIABLES and (nearest := difflib.get_close_matches(name.upper(), _VARIABLES, n=1, cutoff=0.87)):
        yield warning("unknown-variable", f"ms-swift does not read {name}.", f"Did you mean {nearest[0]}?")


def _repeated(recipe: Recipe) -> list[str]:
    text = recipe.path.read_text(encoding="utf-8")
    if recipe.path.suffix == ".json":
        pairs = json.loads(text, object_pairs_hook=list)
        blocks = [pairs, *(value or () for key, value in pairs if key == "ENV")]
        names = [[key for key, _ in block] for block in blocks]
    else:
        root: Any = yaml.compose(text, yaml.SafeLoader)
        nodes = [root, *(node for _, node in root.value if isinstance(node, yaml.MappingNode))]
        names = [[key.value for key, _ in node.value] for node in nodes]
    return [name for block in names for name, times in Counter(block).items() if times > 1]
