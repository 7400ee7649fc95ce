"""Keeps a run out of an output folder that holds another run."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from swift_omni_grpo.tools.doctor.findings import Finding, error
from swift_omni_grpo.utils.checkpoints import arguments_of, checkpoints_in, resumed_from

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import TrainerArguments

_REMEDY = "Go on with that run by `omni-grpo train --resume`, choose another output_dir, or set add_version: true."


def check_output_folder(args: "TrainerArguments") -> Iterator[Finding]:
    """Refuse a run that would replace another's checkpoints, or add its steps to the log of a run on other data."""
    if getattr(args, "add_version", True) or not args.output_dir:
        return
    folder, resumed = Path(args.output_dir).expanduser().resolve(), resumed_from(vars(args))
    if resumed and Path(resumed).expanduser().resolve().parent == folder:
        return
    if checkpoints := checkpoints_in(folder):
        yield error("output-dir", f"{folder} holds {checkpoints[-1].name} of an earlier run.", _REMEDY)
    elif (folder / "logging.jsonl").exists() and (folder / "args.json").exists():
        ours, theirs = ([Path(name).name for name in one["dataset"]] for one in (vars(args), arguments_of(folder)))
        if ours != theirs:
            yield error("output-dir", f"{folder} holds the log of a run on {' '.join(theirs)}.", _REMEDY)
