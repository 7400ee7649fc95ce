"""Finds a run's checkpoints, checks that they are complete, and gives the flags that resume each trainer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

INCOMPLETE = "checkpoint-is-incomplete.txt"  # transformers' name
TRAINED_WITH = "omni_grpo_trained_with"  # in a checkpoint's args.json: the run's plugins, which ms-swift is not to load
_MEGATRON_STEP = "latest_checkpointed_iteration.txt"


def resumed_from(args: Mapping[str, Any]) -> str | None:
    """Return the checkpoint from which a run with these flags resumes, or None."""
    if args.get("finetune") is False:  # Megatron's
        adapters = args.get("adapters") or [None]
        checkpoint = args.get("mcore_adapter") or adapters[0] or args.get("mcore_model") or args.get("model")
    else:
        checkpoint = args.get("resume_from_checkpoint")
    return checkpoint if isinstance(checkpoint, str) else None


def how_to_resume(checkpoint: str) -> str:
    """Return the words that tell a user how to resume from a checkpoint."""
    return "Resume with " + " ".join(resume_flags(checkpoint))


def resume_flags(checkpoint: str) -> list[str]:
    """Return the flags that resume from a checkpoint, for the trainer that wrote it."""
    if not Path(checkpoint, _MEGATRON_STEP).exists():
        return ["--resume_from_checkpoint", checkpoint]
    flags = {
        "full": ["--mcore_model", checkpoint],
        "lora": ["--mcore_adapter", checkpoint],
        "lora_llm": ["--model", f"{checkpoint}-merged"],  # ms-swift keeps no optimizer for it
    }
    return [*flags[arguments_of(Path(checkpoint))["tuner_type"]], "--finetune", "false"]


def arguments_of(checkpoint: Path) -> dict[str, Any]:
    """Return the arguments that ms-swift stored in a checkpoint's or a run's folder."""
    return json.loads((checkpoint / "args.json").read_bytes())


def finished_at(checkpoint: Path) -> float | None:
    """Return the time at which a checkpoint was completed, optimizer state included, or None if it is incomplete."""
    last, sentinel = checkpoint / "trainer_state.json", checkpoint / INCOMPLETE
    try:
        if (checkpoint / _MEGATRON_STEP).exists():
            last = checkpoint / _MEGATRON_STEP
            shards = checkpoint / f"iter_{int(last.read_text()):07d}" / ".metadata"
            has_state = arguments_of(checkpoint)["tuner_type"] == "lora_llm" or b"optimizer" in shards.read_bytes()
        else:  # transformers writes this file last, and only then deletes older checkpoints
            has_state = json.loads(last.read_bytes()) and any(checkpoint.rglob("*optim*"))
        written = last.stat().st_mtime
    except (OSError, ValueError):  # missing, or cut short
        return None
    return written if has_state and not (sentinel.exists() and sentinel.stat().st_mtime > written) else None


def checkpoints_in(folder: Path) -> list[Path]:
    """Return a run's checkpoints, whole or not, in the order of their steps."""
    numbered = [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]
    return sorted(numbered, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])
