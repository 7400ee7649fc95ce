"""Defines the demos, each of which makes its data and its recipe, then trains and scores on the CPU."""

import shlex
import sys
from pathlib import Path
from typing import Any

from swift_omni_grpo.models import spec_named
from swift_omni_grpo.server.from_recipe import listed
from swift_omni_grpo.tool_use import SCHEDULER
from swift_omni_grpo.tools.demo import arrows, recipes, recordings
from swift_omni_grpo.tools.demo.stages import OMNI_GRPO, RESULTS, STAGE_TIMEOUT, Demo, build_model
from swift_omni_grpo.tools.demo.task import END, write_rows, write_split
from swift_omni_grpo.tools.launcher.train import train, with_overrides
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child, swift_command
from swift_omni_grpo.utils.recipe import Recipe

_SPEECH_FAMILY, _TOOLS_FAMILY = "qwen2_5_omni", "qwen3_omni_moe"
_GRPO_ONLY = ("rlhf_type", "reward_funcs", "num_generations", "max_completion_length", "temperature", "beta")


def run_demo(folder: Path, family: str, *, overwrite: bool, async_generate: bool = False) -> None:
    """Teach a miniature with random weights to name a clip's colour and pitch."""
    demo, model, port = Demo(folder, [], overwrite=overwrite), folder / "model", free_port()
    print(
        f"Training a miniature {spec_named(family).title} with GRPO, on the CPU. It has the real classes but "
        "random weights, and is no released model.\nEach clip is red or blue, with a low or a high tone; "
        "the answer, A to D, needs both."
    )
    demo.say("Building the miniature and its clips")
    build_model(family, model, demo.logs / "build.log")
    rows = write_split(demo.data, "train", 64, seed=1, lacking=4)
    write_split(demo.data, "held_out", 64, seed=2)
    values = recipes.trainer(model, family, rows, folder / "runs", free_port()) | recipes.WIDE_GROUPS
    values |= {"add_version": True} | ({"async_generate": True} if async_generate else {})
    serve = demo.write_recipe("rollout.yaml", recipes.server(model, family, port), "swift rollout")
    recipe = demo.write_recipe("train.yaml", recipes.with_server(values, port, free_port()), "omni-grpo train")

    demo.say("Scoring 64 held-out clips before training")
    scores = demo.train_and_score(recipe)
    print(
        f"\nHeld-out accuracy: {scores['before']:.0%} before, {scores['after']:.0%} after (chance is 25%).\n"
        f"Muted it scores {scores['muted']:.0%}, and with the image blanked {scores['blanked']:.0%}.\n"
        f"Logs, result.json and the recipes are in {folder}. Next, see the run, or edit its recipe and train:\n"
        f"  omni-grpo report {folder / 'run'}\n  omni-grpo train {recipe}\n"
        f"With ms-swift's own commands:\n  swift rollout {serve}\n  swift rlhf {recipe}"
    )


def run_speech_demo(folder: Path, source: Path | None, encoder: str, *, overwrite: bool) -> None:
    """Teach a small Qwen2.5-Omni with Whisper's released encoder to label speech: a brief `swift sft`, then GRPO."""
    given = recordings.split(source) if source else None  # before an earlier demo's folder is emptied
    demo = Demo(folder, [Path(encoder), *(file for part in given or () for file, _ in part)], overwrite=overwrite)
    print(
        f"Teaching a small model to name what is said, on the CPU. It has the encoder of {encoder} in "
        "Qwen2.5-Omni's classes, and a new language model. This shows the pipeline; it is no Qwen result."
    )
    if given is None:
        demo.say("Making spoken digits with espeak-ng")
    training, held_out = given or recordings.split(recordings.speak_digits(demo.data / "digits"))
    labels = sorted({label for _, label in training})
    rows = write_rows(demo.data / "train.jsonl", "audio", recordings.QUESTION, training)
    answered = write_rows(demo.data / "sft.jsonl", "audio", recordings.QUESTION, training, answered=True)
    write_rows(demo.data / "held_out.jsonl", "audio", recordings.QUESTION, held_out)

    demo.say(f"Building the model, for {len(training)} recordings of {len(labels)} labels")
    options = {"favoured": [*labels, END], "audio_window": recordings.WINDOW, "whisper": encoder}
    build_model(_SPEECH_FAMILY, folder / "model", demo.logs / "build.log", **options)
    values = recipes.trainer(folder / "model", _SPEECH_FAMILY, rows, folder / "runs", free_port())
    values |= recipes.WIDE_GROUPS | {
        "model": _warm_up(demo, values, answered, steps=50),
        "add_version": True,
        "reward_funcs": ["omni_label"],
        "learning_rate": 3e-4,
        "lr_scheduler_type": "linear",
        "max_steps": 60,
        "freeze_aligner": False,
    }
    recipe = demo.write_recipe("train.yaml", recipes.with_server(values, free_port(), free_port()), "omni-grpo train")

    demo.say(f"Scoring {len(held_out)} held-out recordings, and starting GRPO")
    scores = demo.train_and_score(recipe)
    print(
        f"\nHeld-out accuracy: {scores['before']:.0%} before GRPO, {scores['after']:.0%} after, "
        f"{scores['muted']:.0%} muted (chance is {1 / len(labels):.0%}).\n"
        f"Logs, result.json and recipes are in {folder}. Next:\n  omni-grpo report {folder}"
    )


def run_tools_demo(folder: Path, *, overwrite: bool) -> None:
    """Teach a miniature to call `watch` on the second of a clip that holds the answer."""
    demo = Demo(folder, [], overwrite=overwrite)
    print(
        "Teaching a miniature to look again, on the CPU. A clip flashes in another colour in each of its four seconds. "
        "The prompt shows no flash, but its tint says which second holds the answer."
    )
    demo.say("Building the miniature and its clips")
    command = [sys.executable, "-m", f"{__package__}.flashes", str(folder), _TOOLS_FAMILY]
    Child(command, log=demo.logs / "build.log").finish("Building the miniature", STAGE_TIMEOUT)
    values = recipes.trainer(folder / "model", _TOOLS_FAMILY, demo.data / "train.jsonl", folder / "runs", free_port())
    values["ENV"] |= {"FPS_MAX_FRAMES": 2, "USE_AUDIO_IN_VIDEO": "false"}
    values["ENV"] |= {"OMNI_GRPO_TOOLS": "watch", "OMNI_GRPO_TOOL_TOKENS": 8}
    values |= {
        "model": _warm_up(demo, values, demo.data / "sft.jsonl", steps=150),
        "multi_turn_scheduler": SCHEDULER,
        "max_turns": 2,
        "reward_funcs": ["omni_choice", "omni_evidence"],
        "num_generations": 8,
        "per_device_train_batch_size": 128,
        "max_completion_length": 3,
        "freeze_parameters_ratio": 1.0,  # at this rate, a miniature's other layers would forget the colours
        "trainable_parameters": ["thinker.lm_head"],
        "learning_rate": 7e-3,
        "temperature": 1.6,  # or one tint's right call may never be tried
        "warmup_steps": 5,
        "lr_scheduler_type": "constant_with_warmup",
        "max_steps": 45,
        "add_version": True,
    }
    recipe = demo.write_recipe("train.yaml", recipes.with_server(values, free_port(), free_port()), "omni-grpo train")

    demo.say("Scoring 64 held-out clips, and starting GRPO")
    scores = demo.train_and_score(recipe)
    print(
        f"\nHeld-out accuracy with tools: {scores['before']:.0%} before GRPO, {scores['after']:.0%} after. "
        f"Without tools it is {scores['no_tools']:.0%} (chance is 25%).\n"
        f"Logs, result.json and recipes are in {folder}. To see the spans that it fetched:\n"
        f"  omni-grpo report {folder / 'run'}"
    )


def _warm_up(demo: Demo, values: dict[str, Any], rows: Path, steps: int) -> str:
    """Run `swift sft` on the model of a GRPO recipe's `values`, and return the checkpoint."""
    demo.say(f"Warming it up with {steps} steps of `swift sft`")
    values = values | {
        "dataset": [str(rows)],
        "output_dir": str(demo.folder / "sft"),
        "per_device_train_batch_size": 16,
        "learning_rate": 1e-3,
        "max_steps": steps,
        "freeze_aligner": False,
        "save_only_model": True,
    }
    recipe = demo.write_recipe("sft.yaml", {k: v for k, v in values.items() if k not in _GRPO_ONLY}, "swift sft")
    env = recipes.clean_environment() | Recipe.load(recipe).env  # or the shell's media settings would win
    sft = Child(swift_command("sft", recipe), env=env, log=demo.logs / "sft.log")
    sft.finish("`swift sft`", STAGE_TIMEOUT)
    return str(demo.folder / "sft" / f"checkpoint-{steps}")


def run_vision_demo(folder: Path, recipe: Path, *, overwrite: bool) -> None:
    """Teach the released model of a recipe which way arrows point, and show each command that does it."""
    places = {"dataset": [folder / "data" / "train.jsonl"], "output_dir": folder / "run"}
    values, _ = with_overrides(recipe, recipes.on_this_cpu(free_port()) | places)
    inputs = [recipe, values["model"], *listed(Recipe.load(recipe).values.get("external_plugins"))]
    demo = Demo(folder, list(map(Path, inputs)), overwrite=overwrite)

    def say(line: str) -> None:
        print(f"[{demo.seconds() / 60:4.1f} min] {line}", flush=True)

    def run(*arguments: str) -> None:
        say(f"omni-grpo {shlex.join(arguments)}")
        Child([*OMNI_GRPO, *arguments]).finish(f"`omni-grpo {arguments[0]}`")

    say(f"{values['model']} learns, on the CPU: {arrows.QUESTION}")
    arrows.write_arrows(demo.data, "train", 240)
    arrows.write_arrows(demo.data, "held_out", 80)
    path = recipes.write(demo.logs / "train.yaml", values, "omni-grpo train train.yaml")
    with environment(recipes.clean_environment() | Recipe.load(path).env):
        run(*demo.eval_arguments(values, values["model"], "before"))
        say(f"omni-grpo train {path}")
        checkpoint = train(path, logs=demo.logs, say=say).checkpoint
        run(*demo.eval_arguments(values, checkpoint, "after"))
        run("compare", *(str(demo.logs / name) for name in RESULTS))
        run("report", str(folder / "run"))
    scores = demo.accuracies(listed(values["reward_funcs"])[0])
    say(
        f"Held-out accuracy: {scores['before']:.0%} before, {scores['after']:.0%} after, and "
        f"{scores['blanked']:.0%} with the images blanked (chance is 25%)."
    )
