"""Finds the checkpoint from which `omni-grpo train --resume` continues."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor.output_folder import base_names
from swift_omni_grpo.utils.checkpoints import arguments_of, checkpoints_in, finished_at, resume_flags, step_of

_STATE = "trainer_state.json"
_LENGTHS = ("max_steps", "num_train_epochs", "train_iters")


def find_resumption(values: Mapping[str, Any], say: Callable[[str], None]) -> tuple[list[str], Path | None]:
    """Find the newest complete checkpoint in the output_dir of `values`, the recipe with its flags applied.

    Returns the flags with which the run starts again, and the checkpoint if the run has already finished there.
    """
    if not values.get("output_dir"):
        raise ConfigError("--resume looks for checkpoints in output_dir, and the recipe has none. Add it.")
    folder = Path(str(values["output_dir"])).expanduser().absolute()
    times = {path: finished_at(path) for run in (folder, *folder.glob("v*")) for path in checkpoints_in(run)}
    whole = [(time, step_of(path), path) for path, time in times.items() if time is not None]
    if not whole:
        lacking = f" {len(times)} there are cut short, or lack the optimizer's state." if times else ""
        say(f"{folder} has no checkpoint to resume from, so the run starts.{lacking}")
        return ["--add_version", "true"] if checkpoints_in(folder) else [], None  # which leaves those alone
    # Within a run by step, since a copy has new times. Of several runs, the last to have saved.
    *_, run = max(whole)
    checkpoint = max((path for *_, path in whole if path.parent == run.parent), key=step_of)
    trained = arguments_of(checkpoint)
    _require_same_run(values, trained, checkpoint)
    flags = [*resume_flags(str(checkpoint)), "--output_dir", str(checkpoint.parent), "--add_version", "false"]
    is_megatron = "train_iters" in trained
    last = trained["train_iters"] if is_megatron else json.loads((checkpoint / _STATE).read_bytes())["max_steps"]
    is_as_long = all(float(values[key]) == trained.get(key) for key in _LENGTHS if key in values)
    is_finished = is_as_long and step_of(checkpoint) >= (last or float("inf"))
    say(f"The run has finished at {checkpoint}" if is_finished else f"Resuming from {checkpoint}")
    return flags, checkpoint if is_finished else None


def _require_same_run(values: Mapping[str, Any], trained: Mapping[str, Any], checkpoint: Path) -> None:
    """Raise ConfigError if the checkpoint is of another data set, tuner or model."""
    for key in ("dataset", "tuner_type", *["model"] * (trained.get("tuner_type") != "lora_llm")):
        ours, theirs = base_names(values, key), base_names(trained, key)
        if ours and ours != theirs:
            raise ConfigError(
                f"{checkpoint} is of another run: its {key} is {' '.join(theirs)}, and the recipe's {' '.join(ours)}. "
                "Give this run an output_dir of its own."
            )
