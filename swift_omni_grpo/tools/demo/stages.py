"""Runs the stages that the demos share: building a miniature, training and scoring, each with its own log file."""

import importlib.util
import itertools
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.launcher.plan import OMNI_GRPO
from swift_omni_grpo.tools.launcher.train import train
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.processes import Child
from swift_omni_grpo.utils.recipe import Recipe, as_flags

STAGE_TIMEOUT = 900
RESULTS = ("before.json", "after.json")  # of `omni-grpo eval`, in the logs folder
_MARK = ".omni-grpo-demo"
_MADE = ("model", "data", "sft", "run", "logs", "result.json")
_EVAL_KEYS = ("reward_funcs", "model_type", "torch_dtype", "use_hf", "system", "multi_turn_scheduler", "max_turns")


def build_model(family: str, folder: Path, log: Path, **options: object) -> None:
    """Call `build_miniature` in a child process, so that transformers' messages go to `log`."""
    command = [sys.executable, "-m", f"{__package__}.miniature", family, str(folder), json.dumps(options)]
    Child(command, log=log).finish("Building the miniature", STAGE_TIMEOUT)


class Demo:
    """One run of a demo in `folder`, which it first empties of an earlier demo if told to `overwrite`.

    It never touches one of the `inputs`, or a folder that no demo made.
    """

    def __init__(self, folder: Path, inputs: list[Path], *, overwrite: bool) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise UpstreamError("The demo needs vLLM's CPU build. `make demo` installs it; see docs/get-started.md.")
        Settings.load()  # so that a bad setting is reported before anything is removed
        _empty(folder, inputs, overwrite)
        self.folder, self.data, self.logs = folder, folder / "data", folder / "logs"
        self.logs.mkdir()
        self._started = time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self._started

    def say(self, line: str) -> None:
        print(f"[{self.seconds():3.0f} s] {line}", flush=True)

    def write_recipe(self, name: str, values: dict[str, Any], command: str) -> Path:
        """Write a recipe for the user to keep, with the `command` that runs it as its first line."""
        path = self.folder / name
        if path.exists():  # the user may have edited it
            path.replace(path.with_suffix(".previous.yaml"))
        return recipes.write(path, values, f"{command} {name}")

    def eval_arguments(self, values: dict[str, Any], model: object, when: str) -> list[str]:
        """Return the arguments of `omni-grpo` that score `model` on the held-out rows, into logs/`when`.json."""
        flags = {"dataset": self.data / "held_out.jsonl"} | {key: values[key] for key in _EVAL_KEYS if key in values}
        flags |= {"max_new_tokens": values["max_completion_length"], "device_map": "cpu"}
        return ["eval", str(model), *as_flags(flags), "--output", str(self.logs / f"{when}.json")]

    def accuracies(self, reward: str) -> dict[str, float]:
        """Return the accuracy "before" and "after" training, and after it under each ablation, such as "muted"."""
        before, after = (json.loads((self.logs / name).read_text())["scores"][reward] for name in RESULTS)
        scores = {"before": before["whole"], "after": after.pop("whole")} | after
        return {name: score["mean"] for name, score in scores.items()}

    def train_and_score(self, path: Path) -> dict[str, float]:
        """Train a miniature with the recipe at `path`, and return its `accuracies`, which go to result.json too."""
        recipe = Recipe.load(path)

        def start_scoring(model: object, when: str) -> Child:
            command = [*OMNI_GRPO, *self.eval_arguments(recipe.values, model, when), "--max_batch_size", "64"]
            return Child(command, log=self.logs / f"scoring-{when}.log")

        with environment(recipes.clean_environment() | recipe.env):
            with start_scoring(recipe.values["model"], "before") as scoring:
                # The recipe's own output_dir is for the user's runs, which no later demo removes.
                place = as_flags({"output_dir": self.folder / "run", "add_version": "false"})
                checkpoint = str(train(path, *place, logs=self.logs, say=self.say).checkpoint)
                scoring.finish("Scoring before training", STAGE_TIMEOUT)
            self.say("Scoring them after training: whole, and without each modality")
            start_scoring(checkpoint, "after").finish("Scoring after training", STAGE_TIMEOUT)

        scores = self.accuracies(recipe.values["reward_funcs"][0])
        result = {"format": 1, "family": recipe.values["model_type"], "seconds": round(self.seconds())}
        result |= {f"accuracy_{name}": score for name, score in scores.items()} | {"checkpoint": checkpoint}
        (self.folder / "result.json").write_text(json.dumps(result, indent=2) + "\n")
        return scores


def _empty(folder: Path, inputs: list[Path], overwrite: bool) -> None:
    """Create `folder`, or remove what an earlier demo made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARK).exists():
            raise ConfigError(f"{folder} is not empty, and no demo made it. Choose another folder with --output.")
        (folder / _MARK).touch()
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another with --output.") from error
    earlier = [folder / name for name in _MADE if (folder / name).exists()]
    for given, made in itertools.product(inputs, earlier):
        if given.expanduser().resolve().is_relative_to(made):
            raise ConfigError(f"The input {given} is in {made}, which the demo would replace. Choose another --output.")
    if earlier and not overwrite:
        raise ConfigError(
            f"{folder} holds an earlier demo. Replace it with --overwrite, or choose another --output. "
            "With make, that is ARGS=--overwrite."
        )
    for path in earlier:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
