"""Runs the demo: real `swift` commands in child processes, with their output kept in log files."""

import importlib.util
import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from swift_omni_grpo.demo import recipes
from swift_omni_grpo.demo.task import write_split
from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, HostError, OmniGRPOError, ServerFault
from swift_omni_grpo.processes import Child, free_port, swift_command
from swift_omni_grpo.rewards import omni_choice
from swift_omni_grpo.rollout.connection import Connection
from swift_omni_grpo.settings import Settings

ROWS = 64
_MARK = ".omni-grpo-demo"
_MADE = ("model", "data", "run", "logs", "result.json")
_PATIENCE = 900  # for one stage
_TITLES = {"qwen3_omni_moe": "Qwen3-Omni", "qwen2_5_omni": "Qwen2.5-Omni"}


def run_demo(folder: Path, family: str) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise HostError("The demo needs vLLM's CPU build. `make demo` installs it; docs/install.md has the steps.")
    settings = Settings.load()
    _claim(folder)
    Demo(folder, family, settings).run()


def _claim(folder: Path) -> None:
    """Empty the folder of an earlier demo; never touch one that holds anything else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARK).exists():
            raise ConfigError(f"{folder} is not empty, and no demo made it. Choose another folder with --output.")
        (folder / _MARK).touch()
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another with --output.") from error
    for path in (folder / name for name in _MADE):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    (folder / "logs").mkdir()


class Demo:
    def __init__(self, folder: Path, family: str, settings: Settings) -> None:
        self._folder, self._family, self._settings = folder, family, settings
        self._console = Console(highlight=False, soft_wrap=True, markup=False)
        self._started = time.monotonic()
        self._steps_shown = 0

    def run(self) -> None:
        folder, family = self._folder, self._family
        self._console.print(
            f"Training a miniature {_TITLES[family]} with GRPO, on the CPU. It has the real classes but random "
            "weights, and is no released model.\nEach clip is red or blue, with a low or a high tone; "
            "the answer, A to D, needs both."
        )
        model, port = folder / "model", free_port()
        self._stage(
            "Building the miniature and its clips", "build", [sys.executable, "-m", __name__, family, str(model)]
        )
        train_rows = write_split(folder / "data", "train", ROWS, seed=1)
        held_out = write_split(folder / "data", "held_out", ROWS, seed=2)
        serve = self._write("rollout.yaml", recipes.server(model, family, port), "swift rollout")
        training = recipes.trainer(model, family, train_rows, folder / "run", free_port())
        train = self._write("train.yaml", training | recipes.attached(port, free_port()), "swift rlhf")

        with self._start("rollout", swift_command("rollout", serve)) as server:
            before = self._accuracy("before", model, held_out)
            url = f"http://127.0.0.1:{port}"
            self._wait("Starting `swift rollout`", "rollout", server, lambda: self._is_ready(url))
            self._stage("Training with `swift rlhf`", "train", swift_command("rlhf", train), self._show_steps)
        checkpoint = folder / "run" / f"checkpoint-{recipes.STEPS}"
        after = self._accuracy("after", checkpoint, held_out)

        seconds = round(time.monotonic() - self._started)
        result = {"format": 1, "family": family, "accuracy_before": before, "accuracy_after": after, "seconds": seconds}
        (folder / "result.json").write_text(json.dumps(result | {"checkpoint": str(checkpoint)}, indent=2) + "\n")
        self._console.print(
            f"\nHeld-out accuracy: {before:.0%} before, {after:.0%} after (chance is 25%).", style="bold"
        )
        self._console.print(
            f"Logs, result.json and the recipes are in {folder}. Edit the recipes and run them yourself:\n"
            f"  swift rollout {serve}\n  swift rlhf {train}"
        )

    def _write(self, name: str, recipe: dict[str, Any], command: str) -> Path:
        path = self._folder / name
        if path.exists():  # the user may have edited it
            path.replace(path.with_suffix(".previous.yaml"))
        return recipes.write(path, recipe, f"{command} {name}")

    def _accuracy(self, when: str, model: Path, rows: Path) -> float:
        answers = self._folder / "logs" / f"answers-{when}.jsonl"
        recipe = recipes.common(model, self._family) | {
            "val_dataset": [str(rows)],
            "infer_backend": "transformers",
            "device_map": "cpu",
            "max_batch_size": ROWS,
            "max_new_tokens": 1,
            "temperature": 0,
            "result_path": str(answers),
        }
        path = recipes.write(answers.with_name(f"infer-{when}.yaml"), recipe)
        self._stage(f"Scoring {ROWS} held-out clips {when} training", f"infer-{when}", swift_command("infer", path))
        responses = {row["videos"][0]: row["response"] for row in _read_lines(answers)}
        scores = [omni_choice(responses[row["videos"][0]], row["solution"]) for row in _read_lines(rows)]
        return sum(scores) / len(scores)

    def _start(self, log: str, command: list[str]) -> Child:
        return Child(command, env=recipes.clean_environment(), log=self._folder / "logs" / f"{log}.log")

    def _stage(self, title: str, log: str, command: list[str], show: Callable[[], None] = lambda: None) -> None:
        with self._start(log, command) as child:

            def done() -> bool:
                code = child.process.poll()
                show()
                return code == 0

            self._wait(title, log, child, done)

    def _wait(self, title: str, log: str, child: Child, done: Callable[[], bool]) -> None:
        path, give_up = self._folder / "logs" / f"{log}.log", time.monotonic() + _PATIENCE
        self._console.print(f"[{time.monotonic() - self._started:3.0f} s] {title}")
        with self._console.status(""):
            while True:
                ended = child.process.poll() is not None
                if done():
                    return
                if ended:
                    tail = "\n".join(path.read_text(errors="replace").splitlines()[-12:])
                    raise OmniGRPOError(f"{title} failed. The end of {path}:\n{tail}")
                if time.monotonic() > give_up:
                    raise DeadlineExceeded(f"{title} took more than {_PATIENCE} s. See {path}.")
                time.sleep(0.25)

    def _is_ready(self, url: str) -> bool:
        try:
            return Connection(url, self._settings).status(patience=2)["status"] == "ok"
        except ServerFault:  # not listening yet
            return False

    def _show_steps(self) -> None:
        steps = [row for row in _read_lines(self._folder / "run" / "logging.jsonl") if "reward" in row]
        for number, row in enumerate(steps[self._steps_shown :], self._steps_shown + 1):
            self._console.print(f"        step {number:2}/{recipes.STEPS}  reward {row['reward']:.2f}")
        self._steps_shown = len(steps)


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """Whole lines only: the trainer may be writing the last."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


if __name__ == "__main__":  # in a child, so that transformers' messages go to a log
    from swift_omni_grpo.demo.miniature import build_miniature

    build_miniature(sys.argv[1], Path(sys.argv[2]))
