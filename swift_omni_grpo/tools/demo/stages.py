"""Runs the demo: `train()` and `omni-grpo eval` on a miniature, with their output kept in log files."""

import importlib.util
import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, HostError, OmniGRPOError
from swift_omni_grpo.models import spec_named
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.task import write_split
from swift_omni_grpo.tools.launcher.train import train
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child, log_tail
from swift_omni_grpo.utils.recipe import as_flags

ROWS = 64
_MARK = ".omni-grpo-demo"
_MADE = ("model", "data", "sft", "run", "logs", "result.json")
_PATIENCE = 900  # for one stage
_PROMPT_KEYS = ("model_type", "torch_dtype", "system")


def run_demo(folder: Path, family: str, *, overwrite: bool) -> None:
    prepare(folder, [], overwrite=overwrite)
    Demo(folder, family).run()


def prepare(folder: Path, inputs: list[Path], *, overwrite: bool) -> None:
    """Check that vLLM is installed and the settings are valid, and make `folder` ready for a demo."""
    if importlib.util.find_spec("vllm") is None:
        raise HostError("The demo needs vLLM's CPU build. `make demo` installs it; docs/get-started.md has the steps.")
    Settings.load()
    _claim(folder, inputs, overwrite)


def _claim(folder: Path, inputs: list[Path], overwrite: bool) -> None:
    """Empty the folder of an earlier demo if told to; never touch an input, or a folder that no demo made."""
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
    (folder / "logs").mkdir()


class Demo:
    """Builds a miniature model in `folder`, and scores it before and after training it."""

    reward = "omni_choice"

    def __init__(self, folder: Path, family: str) -> None:
        self._folder, self._family = folder, family
        self._console = Console(highlight=False, soft_wrap=True, markup=False)
        self._started = time.monotonic()

    def run(self) -> None:
        folder, family = self._folder, self._family
        self._console.print(
            f"Training a miniature {spec_named(family).title} with GRPO, on the CPU. It has the real classes but "
            "random weights, and is no released model.\nEach clip is red or blue, with a low or a high tone; "
            "the answer, A to D, needs both."
        )
        model, port = folder / "model", free_port()
        self._say("Building the miniature and its clips")
        with self._start("build", ["-m", __name__, family, str(model)]) as build:
            train_rows = write_split(folder / "data", "train", ROWS, seed=1, lacking=ROWS // 16)
            write_split(folder / "data", "held_out", ROWS, seed=2)
            self._finish("build", build)
        training = recipes.trainer(model, family, train_rows, folder / "runs", free_port()) | recipes.WIDE_GROUPS
        training["add_version"] = True
        serve = self._write("rollout.yaml", recipes.server(model, family, port), "swift rollout")
        recipe = self._write("train.yaml", recipes.with_server(training, port, free_port()), "omni-grpo train")

        self._say(f"Scoring {ROWS} held-out clips before training")
        before, scores = self._train_and_score(recipe, model, family=family)
        verdict = f"Held-out accuracy: {before:.0%} before, {scores['whole']:.0%} after (chance is 25%)."
        self._console.print(f"\n{verdict}", style="bold")
        self._console.print(
            f"Muted it scores {scores['muted']:.0%}, and with the image blanked {scores['blanked']:.0%}.\n"
            f"Logs, result.json and the recipes are in {folder}. Next, see the run, or edit its recipe and train:\n"
            f"  omni-grpo report {folder / 'run'}\n  omni-grpo train {recipe}\n"
            f"With ms-swift's own commands:\n  swift rollout {serve}\n  swift rlhf {recipe}"
        )

    def _train_and_score(self, recipe: Path, model: Path, **about: str) -> tuple[float, dict[str, float]]:
        """Train, and return the held-out accuracy before, and after under each condition.

        Both go to result.json too.
        """
        with self._start_scoring("before", model) as scoring:
            with environment(recipes.clean_environment()):
                # The recipe's own output_dir is for the user's runs, which no later demo removes.
                place = as_flags({"output_dir": self._folder / "run", "add_version": "false"})
                checkpoint = train(recipe, *place, logs=self._folder / "logs", say=self._say).checkpoint
            before = self._scores("before", scoring)["whole"]
        assert checkpoint is not None
        self._say("Scoring them after training: whole, and without each modality")
        with self._start_scoring("after", checkpoint) as scoring:
            scores = self._scores("after", scoring)
        result = {"format": 1, **about, "accuracy_before": before, "seconds": round(time.monotonic() - self._started)}
        result |= {f"accuracy_{name.replace('whole', 'after')}": score for name, score in scores.items()}
        (self._folder / "result.json").write_text(json.dumps(result | {"checkpoint": str(checkpoint)}, indent=2) + "\n")
        return before, scores

    def _say(self, line: str) -> None:
        self._console.print(f"[{time.monotonic() - self._started:3.0f} s] {line}")

    def _write(self, name: str, recipe: dict[str, Any], command: str) -> Path:
        path = self._folder / name
        if path.exists():  # the user may have edited it
            path.replace(path.with_suffix(".previous.yaml"))
        return recipes.write(path, recipe, f"{command} {name}")

    def _start_scoring(self, when: str, model: Path) -> Child:
        values = {
            "dataset": self._folder / "data" / "held_out.jsonl",
            "output": self._folder / "logs" / f"eval-{when}.json",
            "reward_funcs": self.reward,
            "device_map": "cpu",
            "max_batch_size": ROWS,
            "max_new_tokens": 1,
        }
        values |= {key: value for key, value in recipes.common(model, self._family).items() if key in _PROMPT_KEYS}
        return self._start(f"scoring-{when}", ["-m", "swift_omni_grpo", "eval", str(model), *as_flags(values)])

    def _scores(self, when: str, scoring: Child) -> dict[str, float]:
        self._finish(f"scoring-{when}", scoring)
        record = json.loads((self._folder / "logs" / f"eval-{when}.json").read_text())
        return {condition: score["mean"] for condition, score in record["scores"][self.reward].items()}

    def _start(self, stage: str, arguments: list[str]) -> Child:
        env = recipes.clean_environment() | {name: str(v) for name, v in (recipes.MEDIA | recipes.LOCAL).items()}
        return Child([sys.executable, *arguments], env=env, log=self._folder / "logs" / f"{stage}.log")

    def _finish(self, stage: str, child: Child) -> None:
        log = self._folder / "logs" / f"{stage}.log"
        try:
            code = child.process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            raise DeadlineExceeded(f"The stage {stage} took more than {_PATIENCE} s. See {log}.") from None
        if code:
            raise OmniGRPOError(f"The stage {stage} failed. The end of {log}:\n{log_tail(log)}")


if __name__ == "__main__":  # in a child, so that transformers' messages go to a log
    from swift_omni_grpo.tools.demo.miniature import build_miniature

    build_miniature(sys.argv[1], Path(sys.argv[2]))
