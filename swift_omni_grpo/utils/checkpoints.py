"""How each trainer is told to resume."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

INCOMPLETE = "checkpoint-is-incomplete.txt"  # transformers' name
_MEGATRON_STEP = "latest_checkpointed_iteration.txt"


def resumed_from(args: Mapping[str, Any]) -> str | None:
    """The checkpoint that a run with these flags goes on from."""
    if args.get("finetune") is False:  # Megatron's
        adapters = args.get("adapters") or [None]
        checkpoint = args.get("mcore_adapter") or adapters[0] or args.get("mcore_model") or args.get("model")
    else:
        checkpoint = args.get("resume_from_checkpoint")
    return checkpoint if isinstance(checkpoint, str) else None


def how_to_resume(checkpoint: str) -> str:
    if not Path(checkpoint, _MEGATRON_STEP).exists():
        return f"Resume with --resume_from_checkpoint {checkpoint}"
    flags = {
        "full": f"--mcore_model {checkpoint}",
        "lora": f"--mcore_adapter {checkpoint}",
        "lora_llm": f"--model {checkpoint}-merged",  # ms-swift keeps no optimizer for it
    }
    tuner = json.loads(Path(checkpoint, "args.json").read_bytes())["tuner_type"]
    return f"Resume with {flags[tuner]} --finetune false"
