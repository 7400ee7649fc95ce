"""Keeps a run out of an output folder that holds another run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_omni_grpo.server.from_recipe import listed
from swift_omni_grpo.tools.doctor.findings import Findings, error
from swift_omni_grpo.utils.checkpoints import arguments_of, checkpoints_in, resumed_from

_REMEDY = "Go on with that run by `omni-grpo train --resume`, choose another output_dir, or set add_version: true."


def check_output_folder(flags: Mapping[str, Any]) -> Findings:
    """Refuse a run that would replace another's checkpoints, or add its steps to the log of a run on other data."""
    if flags.get("add_version", True) or not flags["output_dir"]:
        return
    folder, resumed = Path(flags["output_dir"]).expanduser().resolve(), resumed_from(flags)
    if resumed and Path(resumed).expanduser().resolve().parent == folder:
        return
    if checkpoints := checkpoints_in(folder):
        yield error("output-dir", f"{folder} holds {checkpoints[-1].name} of an earlier run.", _REMEDY)
    elif (folder / "logging.jsonl").exists() and (folder / "args.json").exists():
        theirs = base_names(arguments_of(folder), "dataset")
        if theirs != base_names(flags, "dataset"):
            yield error("output-dir", f"{folder} holds the log of a run on {' '.join(theirs)}.", _REMEDY)


def base_names(flags: Mapping[str, Any], key: str) -> list[str]:
    """Return the last part of each path under `key`, since a requeued job may find its files mounted elsewhere."""
    return [Path(name).name for name in listed(flags.get(key))]
