"""The passes in real `swift rlhf` and `megatron rlhf`, stock and with the plugin, on models that are mostly layers.

Arguments, if any, select rows by a word of their names.
"""

import shutil
import sys
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from benchmarks.common import PLUGINS, print_table, workspace
from swift_omni_grpo.tools.demo.miniature import build_miniature
from swift_omni_grpo.utils.processes import swift_command
from tests.support import media
from tests.support.decoders import SMALL_IDS, build_text, build_vl
from tests.support.megatron import RECOMPUTE, RECORDER, MegatronTrainer
from tests.support.runs import COLOCATE, LORA, PLUGIN, PROBES, Trainer, read_lines

GROUP, PICTURE_TOKENS = 8, 1024
# The head has 8% of the weights that a token meets. In Qwen3-Omni 30B it has about a tenth.
SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 2048}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2}
SINGLY = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": GROUP}
OMNI = "qwen3_omni_moe"


@dataclass
class Work:
    name: str
    family: str = OMNI
    flags: dict = field(default_factory=lambda: SINGLY)
    prompt: int = 2000
    completion: int = 128
    groups: int = 1  # of which only the first has rewards that differ
    against: dict | None = None  # the plugin with these variables, in the place of stock
    env: dict = field(default_factory=dict)  # for both


WORK = [
    Work("Batch size 1, accumulation 8"),
    Work("Batch size 8", flags={"per_device_train_batch_size": GROUP}),
    Work("A text model, batch size 1", "qwen3"),
    Work("Qwen3-VL, batch size 1", "qwen3_vl"),
    Work(
        "Three quarters of the groups with zero variance, beta 0",
        flags=SINGLY | {"gradient_accumulation_steps": 4 * GROUP, "beta": 0.0},
        groups=4,
        against={"OMNI_GRPO_SKIP_TIED_GROUPS": False},
    ),
    Work("Two tool results of 200 tokens", env={"BENCH_TOOLS": 1}),
    Work("A teacher", flags=SINGLY | {"teacher_model": "teacher", "teacher_model_type": OMNI}),
    Work("Megatron, a group in one micro-batch", flags={"micro_batch_size": GROUP}),
    Work("Megatron, micro-batch 1", flags={"micro_batch_size": 1}),
    Work("Short prompts, C = 1,024", prompt=32, completion=1024),
]


def build(family, folder):
    if folder.exists():
        return folder
    if family == "qwen3":
        return build_text(folder, **SHAPE, head_dim=64)
    if family == "qwen3_vl":
        return build_vl(folder, family, SMALL_IDS, **SHAPE)
    build_miniature(family, folder, text_config=SHAPE | {"moe_intermediate_size": 768, "num_experts": 8})
    return folder


def rows_for(work, folder):
    """Those of one step. With a tower, half of a prompt is a picture."""
    rows = []
    for index in range(work.groups):
        question, columns, filler = "Easy?" if index else "Hard?", {}, work.prompt - 24
        if work.family != "qwen3" and work.prompt > PICTURE_TOKENS:
            pixels = np.random.default_rng(index).integers(256, size=(1024, 1024, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path := folder / f"{index}.png")
            question, columns, filler = f"<image>{question}", {"images": [str(path)]}, filler - PICTURE_TOKENS - 2
        rows.append(media.row(question + "x" * filler, **columns))
    return media.write_rows(folder / "rows.jsonl", rows)


def for_megatron(flags):
    dropped = ("gradient_checkpointing", "max_steps", "learning_rate", "train_dataloader_shuffle")
    flags = {name: value for name, value in flags.items() if name not in dropped} | COLOCATE | RECOMPUTE
    flags["external_plugins"].insert(1, RECORDER)
    return flags | {"global_batch_size": GROUP, "train_iters": 2, "lr": 1e-6, "vllm_max_model_len": 4096}


def measure(work, folder, model, env):
    """`env` is None for stock."""
    folder.mkdir(parents=True)
    flags = LORA | {"num_generations": GROUP, "beta": 0.04, "gradient_checkpointing": True, "max_steps": 2}
    flags |= {"dataset_shuffle": False, "train_dataloader_shuffle": False, "log_rollout_offpolicy_metrics": False}
    flags |= {"reward_funcs": ["often_tied"], "max_completion_length": work.completion, "learning_rate": 1e-6}
    flags |= work.flags | ({"template": "qwen"} if work.family == "qwen3" else {})
    flags["external_plugins"] = [PROBES, str(PLUGINS / "fixed_completions.py"), *([] if env is None else [PLUGIN])]
    env = {"BENCH_TOKENS": work.completion, "IMAGE_MAX_TOKEN_NUM": PICTURE_TOKENS} | work.env | (env or {})
    kind, command = Trainer, swift_command("rlhf")
    if "teacher_model" in flags:  # a copy, or ms-swift would take the model without its adapter
        flags["teacher_model"] = str(shutil.copytree(model, folder / "teacher"))
    if "micro_batch_size" in flags:
        env["BENCH_MICRO_BATCH"] = flags.pop("micro_batch_size")
        kind, command, flags = (
            MegatronTrainer,
            [sys.executable, "-m", "swift.cli._megatron.main", "rlhf"],
            for_megatron(flags),
        )
        env |= {"OMNI_GRPO_TOKEN_CHECK": False, "OMNI_GRPO_DRIFT_ALARM": False}  # vLLM has sampled none of this
        env |= {} if PLUGIN in flags["external_plugins"] else {"TEST_STOCK": 1}
    run = kind(folder, model, work.family, rows_for(work, folder), env=env, command=command, **flags)
    return read_lines(run.finish().folder / "timings.jsonl")[-1]


def main(words):
    folder, table = workspace("passes"), []
    for index, work in enumerate(WORK):
        if words and not any(word.lower() in work.name.lower() for word in words):
            continue
        model = build(work.family, folder / work.family)
        theirs, ours = (measure(work, folder / f"{index}-{n}", model, env) for n, env in enumerate((work.against, {})))
        speed = f"{theirs['seconds']:.1f} / {ours['seconds']:.1f} = {theirs['seconds'] / ours['seconds']:.2f}"
        memory = f"{ours['GB']:.2f} / {theirs['GB']:.2f} = {ours['GB'] / theirs['GB']:.0%}"
        table.append([work.name, theirs["length"] - work.completion, speed, memory])
        print(*table[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table(["Work", "P, with any results", "Seconds, stock / plugin", "Peak GB, plugin / stock"], table)


if __name__ == "__main__":
    main(sys.argv[1:])
