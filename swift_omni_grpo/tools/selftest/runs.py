"""Defines the self-test's runs, which are ordinary recipes under `omni-grpo train`, on whatever devices there are."""

import json
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.server.from_recipe import DEVICES
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.command import Family
from swift_omni_grpo.tools.demo.stages import OMNI_GRPO, STAGE_TIMEOUT, build_model
from swift_omni_grpo.tools.demo.task import write_split
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child

RUN, FOUND = "SWIFT_OMNI_GRPO_SELFTEST", "found.jsonl"  # the variable that names a run to its probes; their file
STEPS = 3
TRAINED_TWICE = ("savings", "teacher", "megatron-savings")  # on one rollout, without the optimizations and with
_FAMILY, _TEACHER = Family.qwen3_omni_moe.value, Family.qwen2_5_omni.value
_ON_ANY_DEVICE = ("USE_HF", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")


@dataclass(frozen=True)
class Outcome:
    """What one run left: its logged steps, what the probes recorded, and why it failed, if it did."""

    steps: list[dict[str, Any]]  # the trainer's log
    found: dict[str, Any]  # by the probes
    failure: str | None


@dataclass(frozen=True)
class Runner:
    """Builds the miniature model and its data in `folder`, and makes the runs there."""

    folder: Path
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    dtype: str
    plugins: list[str]

    def build(self) -> None:
        """Write the miniature and the clips that all runs share."""
        write_split(self.folder / "data", "train", 8, seed=1)
        build_model(_FAMILY, self.folder / "model", self.folder / "build.log")

    def skip_reason(self, name: str) -> str | None:
        """Return why the named run cannot be made on this machine, or None."""
        needed = [] if name in ("savings", "teacher") else ["vllm"]
        if name.startswith("megatron"):
            needed += ["megatron", "mcore_bridge", *["transformer_engine"] * bool(self.gpus)]
        if missing := [module for module in needed if find_spec(module) is None]:
            return f"{' and '.join(missing)} cannot be imported"
        return "it needs two GPUs" if name in ("server", "ranks") and len(self.gpus) == 1 else None

    def run(self, name: str) -> Outcome:
        """Make the named run, and return what it left, whether or not it failed."""
        folder = self.folder / name
        folder.mkdir()
        if name == "teacher":
            build_model(_TEACHER, self.folder / "teacher-model", folder / "build.log")
        recipe = recipes.write(folder / "recipe.yaml", self.recipe(name))
        command, failure = [*OMNI_GRPO, "train", str(recipe), "--no-doctor"], None
        run = Child(command, env=recipes.clean_environment(), log=folder / "selftest.log", cwd=folder)
        try:
            run.finish("The run", STAGE_TIMEOUT)
        except OmniGRPOError as error:
            failure = str(error).rpartition("omni-grpo: ")[2]  # the command's own message, if it left one
        steps = [line for line in _lines(folder / "run" / "logging.jsonl") if "loss" in line]
        return Outcome(steps, {key: value for line in _lines(folder / FOUND) for key, value in line.items()}, failure)

    def recipe(self, name: str) -> dict[str, Any]:
        """Return the named run's recipe for this machine's devices."""
        data, output = self.folder / "data" / "train.jsonl", self.folder / name / "run"
        recipe = recipes.trainer(self.folder / "model", _FAMILY, data, output, free_port())
        recipe["external_plugins"] += [str(Path(__file__).with_name("probes.py")), *self.plugins]
        recipe |= {"reward_funcs": ["selftest"], "per_device_train_batch_size": 8, "max_completion_length": 8}
        recipe |= {"max_steps": STEPS, "torch_dtype": self.dtype, "gradient_checkpointing": True}
        env = recipe["ENV"] | {RUN: name}
        if self.gpus:  # with vLLM's usual processes, and its CUDA graphs
            env = {key: value for key, value in env.items() if key in _ON_ANY_DEVICE or key not in recipes.LOCAL}
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[: 2 if name == "ranks" else 1])
            recipe |= {"use_cpu": False, "bf16": self.dtype == "bfloat16", "attn_impl": "sdpa"}
        recipe |= {"ENV": env, "save_strategy": "no"}
        if name in TRAINED_TWICE:
            recipe |= {"max_steps": 2, "learning_rate": 0.0}
        if name in ("savings", "teacher"):  # a group spans two micro-batches
            recipe |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_grad_norm": 0}
            teacher = {"teacher_model": str(self.folder / "teacher-model"), "teacher_model_type": _TEACHER}
            return recipe | (teacher if name == "teacher" else {})
        recipe |= recipes.VLLM | {"use_vllm": True, "vllm_mode": "colocate", "vllm_enforce_eager": not self.gpus}
        if name == "server":
            recipe |= recipes.attached(free_port(), free_port())
            env[DEVICES] = self.gpus[1] if self.gpus else "cpu"
        elif name == "ranks":
            env |= {"NPROC_PER_NODE": 2, "MASTER_ADDR": "127.0.0.1"}
            recipe |= {} if self.gpus else {"ddp_backend": "gloo"}
        elif name == "colocate" and self.gpus:
            recipe["sleep_level"] = 2
        elif name.startswith("megatron"):
            recipe = {key: value for key, value in recipe.items() if key not in ("attn_impl", "save_strategy")}
            return recipes.for_megatron(recipe) | {"vit_attn_impl": "sdpa", "bf16": self.dtype == "bfloat16"}
        return recipe


def visible_gpus(count: int) -> list[str]:
    """Return the names of the `count` GPUs that torch sees, as CUDA_VISIBLE_DEVICES takes them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
