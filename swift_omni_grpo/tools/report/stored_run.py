"""Finds a run's folder, and loads what ms-swift and the plugin have written there."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media import quarantine
from swift_omni_grpo.rollout import sample_file
from swift_omni_grpo.tools.report import records
from swift_omni_grpo.tools.report.records import Record, integer, number
from swift_omni_grpo.utils import events
from swift_omni_grpo.utils.checkpoints import resumed_from

LOG = "logging.jsonl"
_SIGNS = (LOG, "args.json", "omni_grpo")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")

Points = list[tuple[int, float]]


@dataclass
class Run:
    """The arguments, logs, events and samples that a run has stored in its folder."""

    folder: Path
    args: Record = field(default_factory=dict)
    train: list[Record] = field(default_factory=list)  # each with its "step", in order
    evals: list[Record] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    optimizations: Record = field(default_factory=dict)  # by title: what rules each out, as last recorded
    quarantined: list[Record] = field(default_factory=list)
    samples: list[Record] = field(default_factory=list)
    resumes: list[int] = field(default_factory=list)  # steps after which it was resumed
    step: int = 0
    max_steps: int = 0
    finished: bool = False
    ended: bool = False  # ms-swift wrote its closing line, as it also does after an exception
    notes: list[str] = field(default_factory=list)

    def series(self, key: str) -> Points:
        rows = self.evals if key.startswith("eval_") else self.train
        return [(row["step"], value) for row in rows if (value := number(row.get(key))) is not None]

    def names(self, prefix: str, suffix: str = "") -> list[str]:
        """Return the part between `prefix` and `suffix` of each training metric's key that has both."""
        keys = dict.fromkeys(k for row in self.train for k in row if k.startswith(prefix) and k.endswith(suffix))
        return [key.removeprefix(prefix).removesuffix(suffix) for key in keys]


def load(path: Path) -> Run:
    folder, others = _find(path)
    run = _load(folder, {folder})
    if others:
        run.notes.append(f"This is the newest of {others + 1} runs in {path}. Name another's folder to see it.")
    return run


def _find(path: Path) -> tuple[Path, int]:
    """Return the folder of the run that `path` means, and how many other runs `path` holds."""
    if _CHECKPOINT.fullmatch(path.name) or path.name in _SIGNS:
        path = path.parent if path.exists() else path
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder. Give the --output_dir of a run.")
    for root in (path, path / "run"):  # the second is the demo's
        versions = [(int(m[1]), child) for child in root.glob("v*-*") if (m := re.match(r"v(\d+)-", child.name))]
        folders = [root, *(child for _, child in sorted(versions))]
        if found := [folder for folder in folders if any((folder / sign).exists() for sign in _SIGNS)]:
            return found[-1], len(found) - 1
    raise ConfigError(
        f"{path} holds no run: neither it nor a v0-... folder in it has {LOG}, args.json or omni_grpo/. "
        "Give the --output_dir of a run, once that has loaded its model."
    )


def _load(folder: Path, seen: set[Path]) -> Run:
    run, ours = Run(folder), folder / "omni_grpo"
    _read_args(run)
    _read_log(run)
    for event in records.read(ours / "events.jsonl", run.notes, events.FORMAT):
        if event.get("event") == events.OPTIMIZATIONS and isinstance(causes := event.get("ruled_out_by"), dict):
            run.optimizations = causes
        else:
            run.events.append(event)
    run.quarantined = list(records.read(ours / quarantine.FILE, run.notes, quarantine.FORMAT))
    for record in records.read(ours / sample_file.FILE, run.notes, sample_file.FORMAT):
        _append(run.samples, record | {"step": integer(record.get("step")) or 0})
    if checkpoint := resumed_from(run.args):
        if checkpoint.isprintable():
            _join_earlier(run, Path(checkpoint), seen)
        else:
            run.notes.append("resume_from_checkpoint in args.json is no usable path, so curves start at the resume.")
    return run


def _read_args(run: Run) -> None:
    try:
        args = records.parse((run.folder / "args.json").read_bytes())
    except OSError:
        args = None
    if args is None:
        run.notes.append("args.json is missing or damaged, so the recipe is not shown.")
    run.args = args or {}
    run.max_steps = integer(run.args.get("max_steps") or run.args.get("train_iters")) or 0


def _read_log(run: Run) -> None:
    for record in records.read(run.folder / LOG, run.notes):
        done, _, total = str(record.get("global_step/max_steps") or record.get("iteration")).partition("/")
        if "log_history" in record:
            run.finished &= not run.ended  # a second closing line is another attempt's
            run.ended, run.step = True, max(integer(record.get("global_step")) or 0, run.step)
        elif "last_model_checkpoint" in record:  # Megatron's closing line, which does not say how the run ended
            run.ended, run.finished = True, 0 < run.max_steps <= run.step
        elif (step := integer(done)) is not None:
            run.step, run.max_steps = step, integer(total) or 0
            if any(key.startswith("eval_") for key in record):
                _append(run.evals, record | {"step": step})
                continue
            run.ended, run.finished = False, "train_runtime" in record
            if not run.finished:
                _append(run.train, record | {"step": step})
                while run.evals and run.evals[-1]["step"] >= step:
                    run.evals.pop()


def _append(rows: list[Record], row: Record) -> None:
    """Append a row in the place of those from its step on: a step that comes again was redone after a resume."""
    while rows and rows[-1]["step"] >= row["step"]:
        rows.pop()
    rows.append(row)


def _join_earlier(run: Run, checkpoint: Path, seen: set[Path]) -> None:
    """Put the resumed run's history, as far as its checkpoint, before this one's."""
    match = _CHECKPOINT.fullmatch(checkpoint.name) or _CHECKPOINT.fullmatch(checkpoint.resolve().name)
    if match is None or (run.args.get("resume_only_model") and run.args.get("ignore_data_skip")):
        return  # the second counts its steps afresh
    step = int(match[1])
    run.resumes, run.step = [step], max(run.step, step)
    places = (checkpoint.parent, run.folder.parent / checkpoint.parent.name)  # the second: both have been moved
    folder = next((place.resolve() for place in places if (place / LOG).exists()), None)
    if folder is None:
        run.notes.append(f"The run resumed from {checkpoint}, whose log is gone: the curves start there.")
    if folder is None or folder in seen or (run.train and run.train[0]["step"] <= step):
        return
    earlier = _load(folder, seen | {folder})
    run.notes += [f"Steps up to {step:,} are those of {folder}.", *earlier.notes]
    run.resumes[:0], run.events[:0] = earlier.resumes, [event | {"earlier": True} for event in earlier.events]
    run.train[:0] = [row for row in earlier.train if row["step"] <= step]
    run.evals[:0] = [row for row in earlier.evals if row["step"] <= step]
    run.samples[:0] = [row | {"writer": None} for row in earlier.samples if row["step"] <= step]
