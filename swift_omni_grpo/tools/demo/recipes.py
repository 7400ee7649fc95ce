"""Builds the demo's recipes, which are ordinary ms-swift files left in its folder for the user to edit and run."""

import os
from pathlib import Path
from typing import Any

import yaml

from swift_omni_grpo.server.from_recipe import DEVICES, FLAGS, TORCHRUN
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

STEPS = 35
# In groups of 4, an unlucky start can leave one answer so rare that it is never drawn, and so never learnt.
WIDE_GROUPS = {"num_generations": 8, "per_device_train_batch_size": 128}
MEDIA = {"USE_AUDIO_IN_VIDEO": "true", "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 16}
LOCAL = {
    "USE_HF": 1,
    "HF_HUB_OFFLINE": 1,
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # vLLM compiles a few functions even when told to be eager, which takes time and a C++ compiler.
    "TORCHDYNAMO_DISABLE": 1,
    # One process in place of three: each would spend a quarter of a minute on imports.
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    # Trainer and server take turns on the same cores, so idle threads must not spin.
    "OMP_WAIT_POLICY": "passive",
}
VLLM = {
    "vllm_max_model_len": 2048,
    "vllm_enforce_eager": True,
    "vllm_gpu_memory_utilization": 0.15,
    # vLLM sizes its memory with a dummy of the largest clip that the processor allows.
    "vllm_engine_kwargs": {"mm_processor_kwargs": {"max_pixels": 65536, "min_pixels": 3136}},
}


def _common(model: Path, family: str) -> dict[str, Any]:
    return {
        "ENV": MEDIA | LOCAL,
        "model": str(model),
        "model_type": family,
        "torch_dtype": "float32",
        "system": "",
        "external_plugins": [str(PLUGIN_PATH)],
    }


def server(model: Path, family: str, port: int) -> dict[str, Any]:
    """Return a `swift rollout` recipe that serves a miniature on the CPU."""
    return _common(model, family) | VLLM | {"host": "127.0.0.1", "port": port}


def trainer(model: Path, family: str, dataset: Path, output: Path, master_port: int) -> dict[str, Any]:
    """Return a `swift rlhf` recipe that trains a miniature on the CPU, without vLLM."""
    recipe: dict[str, Any] = _common(model, family) | {
        "rlhf_type": "grpo",
        "tuner_type": "full",
        "dataset": [str(dataset)],
        "reward_funcs": ["omni_choice"],
        "num_generations": 4,
        "per_device_train_batch_size": 64,
        "max_completion_length": 1,
        "temperature": 1.0,
        "beta": 0.0,
        "learning_rate": 5e-4,
        "lr_scheduler_type": "constant",
        "max_steps": STEPS,
        "logging_steps": 1,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "fp16": False,
        "dataloader_num_workers": 0,
        "check_model": False,
        "report_to": "none",
        "output_dir": str(output),
        "add_version": False,
    }
    recipe["ENV"]["MASTER_PORT"] = master_port
    return recipe


def for_megatron(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a `swift rlhf` recipe under the keys of `megatron rlhf`."""
    dropped = ("gradient_checkpointing", "use_cpu", "report_to")
    renamed = {
        "per_device_train_batch_size": "global_batch_size",
        "learning_rate": "lr",
        "lr_scheduler_type": "lr_decay_style",
        "max_steps": "train_iters",
    }
    recipe = {renamed.get(key, key): value for key, value in recipe.items() if key not in dropped}
    ranks = {"NPROC_PER_NODE": 1, "MASTER_ADDR": "127.0.0.1"}
    return recipe | {"ENV": ranks | recipe["ENV"], "micro_batch_size": 1}


def on_this_cpu(master_port: int) -> dict[str, Any]:
    """Return the overrides with which a released model's colocate recipe runs here. It may download that model."""
    has_bf16 = {"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split())
    return {
        "ENV": {name: value for name, value in LOCAL.items() if name != "HF_HUB_OFFLINE"}
        | {"MASTER_PORT": master_port},
        "use_cpu": True,
        "torch_dtype": "bfloat16" if has_bf16 else "float32",
        "bf16": bool(has_bf16),
        "fp16": False,  # which ms-swift would turn on for float32
        "vllm_enforce_eager": True,
        # The prefix cache shares whole blocks, and a CPU's 128 tokens are more than a prompt of one tile.
        "vllm_engine_kwargs": {"block_size": 32, "skip_mm_profiling": True},
        "dataloader_num_workers": 0,
        "report_to": "none",
        "add_version": False,
        "external_plugins": [str(PLUGIN_PATH)],
    }


def attached(port: int, sync_port: int) -> dict[str, Any]:
    """Return the keys with which a trainer's recipe uses a server on this machine."""
    return {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_host": "127.0.0.1",
        "vllm_server_port": port,
        "vllm_server_group_port": sync_port,
    }


def with_server(recipe: dict[str, Any], port: int, sync_port: int) -> dict[str, Any]:
    """Return a trainer's recipe that also describes its server, for `omni-grpo train` to start."""
    return recipe | VLLM | attached(port, sync_port) | {"ENV": recipe["ENV"] | {DEVICES: "cpu"}}


def write(path: Path, recipe: dict[str, Any], usage: str = "") -> Path:
    """Write a recipe to `path` and return that, with any `usage` as a comment on the first line."""
    path.write_text((f"# {usage}\n" if usage else "") + yaml.safe_dump(recipe, sort_keys=False))
    return path


def clean_environment() -> dict[str, str]:
    """Return this process's variables without those that would change the demo, since they beat a recipe's."""
    theirs = {*MEDIA, *LOCAL, *TORCHRUN, DEVICES, FLAGS}
    kept = {name: value for name, value in os.environ.items() if name not in theirs}
    return kept | {"no_proxy": "127.0.0.1"}
