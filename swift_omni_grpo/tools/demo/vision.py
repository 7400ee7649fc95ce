"""Runs the vision demo: a released model learns which way arrows point, through the commands that users run."""

import json
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.arrows import QUESTION, write_arrows
from swift_omni_grpo.tools.demo.stages import prepare
from swift_omni_grpo.tools.launcher.train import train, with_overrides
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child
from swift_omni_grpo.utils.recipe import Recipe, as_flags

TRAINING_ROWS, HELD_OUT_ROWS = 240, 80


def run_vision_demo(folder: Path, recipe: Path, *, overwrite: bool) -> None:
    started, data, logs = time.monotonic(), folder / "data", folder / "logs"
    places = {"dataset": [data / "train.jsonl"], "output_dir": folder / "run"}
    values, _ = with_overrides(recipe, recipes.on_this_cpu(free_port()) | places)
    plugins = Recipe.load(recipe).values.get("external_plugins") or []
    named = [recipe, values["model"], *([plugins] if isinstance(plugins, str) else plugins)]
    prepare(folder, list(map(Path, named)), overwrite=overwrite)
    env = recipes.clean_environment() | {name: str(value) for name, value in values["ENV"].items()}

    def say(line: str) -> None:
        print(f"[{(time.monotonic() - started) / 60:4.1f} min] {line}", flush=True)

    def run(*words: object) -> None:
        command = [sys.executable, "-m", "swift_omni_grpo", *map(str, words)]
        say(f"omni-grpo {shlex.join(command[3:])}")
        with Child(command, env=env) as child:
            if child.process.wait():
                raise OmniGRPOError(f"`omni-grpo {words[0]}` failed. Its message is above.")

    def score(model: str | Path | None, result: Path) -> None:
        flags: dict[str, Any] = {key: values[key] for key in ("reward_funcs", "torch_dtype", "use_hf") if key in values}
        flags |= {"max_new_tokens": values["max_completion_length"], "device_map": "cpu", "output": result}
        run("eval", model, "--dataset", data / "held_out.jsonl", *as_flags(flags))

    say(f"{values['model']} learns, on the CPU: {QUESTION}")
    write_arrows(data, "train", TRAINING_ROWS)
    write_arrows(data, "held_out", HELD_OUT_ROWS)
    before, after = logs / "before.json", logs / "after.json"
    score(values["model"], before)
    path = recipes.write(logs / "train.yaml", values, "omni-grpo train train.yaml")
    say(f"omni-grpo train {path}")
    with environment(env):
        checkpoint = train(path, logs=logs, say=say).checkpoint
    score(checkpoint, after)
    run("compare", before, after)
    run("report", folder / "run")
    start, end = (json.loads(result.read_text())["scores"][values["reward_funcs"][0]] for result in (before, after))
    say(
        f"Held-out accuracy: {start['whole']['mean']:.0%} before, {end['whole']['mean']:.0%} after, and "
        f"{end['blanked']['mean']:.0%} with the images blanked (chance is 25%)."
    )
