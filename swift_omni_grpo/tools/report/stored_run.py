"""Finds a run's folder, and loads what ms-swift and the plugin have written there."""

import contextlib
import os
import re
from pathlib import Path

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media import quarantine
from swift_omni_grpo.rollout import sample_file
from swift_omni_grpo.tools.report.records import Record, integer, number, parse, read
from swift_omni_grpo.utils import events
from swift_omni_grpo.utils.checkpoints import resumed_from

LOG = "logging.jsonl"
_RUN_FILES = (LOG, "args.json", "omni_grpo")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")

Points = list[tuple[int, float]]


class Run:
    """The arguments, logs, events and samples that a run has stored in its folder."""

    def __init__(self, folder: Path, later: tuple[Path, ...] = ()) -> None:
        """Read the folder, and that of the run which it resumed. `later` are the runs that resumed this one."""
        self.folder, ours = folder, folder / "omni_grpo"
        self.notes: list[str] = []
        self.args = self._read_args()
        self.step, self.max_steps = 0, integer(self.args.get("max_steps") or self.args.get("train_iters")) or 0
        self.finished = False
        self.ended = False  # ms-swift wrote its closing line, as it also does after an exception
        self.train: list[Record] = []  # each with its "step", in order
        self.evals: list[Record] = []
        self._read_log()
        self.events: list[Record] = []
        self.optimizations: Record = {}  # by title: what rules each out, as last recorded
        for event in read(ours / "events.jsonl", self.notes, events.FORMAT):
            if event.get("event") == events.OPTIMIZATIONS and isinstance(causes := event.get("ruled_out_by"), dict):
                self.optimizations = causes
            else:
                self.events.append(event)
        self.quarantined = list(read(ours / quarantine.FILE, self.notes, quarantine.FORMAT))
        self.samples: list[Record] = []
        for record in read(ours / sample_file.FILE, self.notes, sample_file.FORMAT):
            _append(self.samples, record | {"step": integer(record.get("step")) or 0})
        self.resumes: list[int] = []  # steps after which it was resumed
        if checkpoint := resumed_from(self.args):
            self._join_earlier(Path(checkpoint), (*later, folder))

    def series(self, key: str) -> Points:
        rows = self.evals if key.startswith("eval_") else self.train
        return [(row["step"], value) for row in rows if (value := number(row.get(key))) is not None]

    def names(self, prefix: str, suffix: str = "") -> list[str]:
        """Return the part between `prefix` and `suffix` of each training metric's key that has both."""
        keys = dict.fromkeys(k for row in self.train for k in row if k.startswith(prefix) and k.endswith(suffix))
        return [key.removeprefix(prefix).removesuffix(suffix) for key in keys]

    def _read_args(self) -> Record:
        with contextlib.suppress(OSError):
            if (args := parse((self.folder / "args.json").read_bytes())) is not None:
                return args
        self.notes.append("args.json is missing or damaged, so the recipe is not shown.")
        return {}

    def _read_log(self) -> None:
        for record in read(self.folder / LOG, self.notes):
            done, _, total = str(record.get("global_step/max_steps") or record.get("iteration")).partition("/")
            if "log_history" in record:
                self.finished &= not self.ended  # a second closing line is another attempt's
                self.ended, self.step = True, max(integer(record.get("global_step")) or 0, self.step)
            elif "last_model_checkpoint" in record:  # Megatron's closing line, which does not say how the run ended
                self.ended, self.finished = True, 0 < self.max_steps <= self.step
            elif (step := integer(done)) is not None:
                self.step, self.max_steps = step, integer(total) or 0
                if any(key.startswith("eval_") for key in record):
                    _append(self.evals, record | {"step": step})
                    continue
                self.ended, self.finished = False, "train_runtime" in record
                if not self.finished:
                    _append(self.train, record | {"step": step})
                    while self.evals and self.evals[-1]["step"] >= step:
                        self.evals.pop()

    def _join_earlier(self, checkpoint: Path, seen: tuple[Path, ...]) -> None:
        """Put the resumed run's history, as far as its checkpoint, before this one's."""
        linked = checkpoint.resolve() if os.path.islink(checkpoint) else checkpoint
        match = _CHECKPOINT.fullmatch(checkpoint.name) or _CHECKPOINT.fullmatch(linked.name)
        if match is None or (self.args.get("resume_only_model") and self.args.get("ignore_data_skip")):
            return  # the second counts its steps afresh
        step = int(match[1])
        self.resumes, self.step = [step], max(self.step, step)
        places = (checkpoint.parent, self.folder.parent / checkpoint.parent.name)  # the second: both have been moved
        folder = next((place.resolve() for place in places if (place / LOG).exists()), None)
        if folder is None:
            self.notes.append(f"The run resumed from {checkpoint}, whose log is gone: the curves start there.")
        if folder is None or folder in seen or (self.train and self.train[0]["step"] <= step):
            return
        earlier = Run(folder, seen)
        self.notes += [f"Steps up to {step:,} are those of {folder}.", *earlier.notes]
        self.resumes[:0], self.events[:0] = earlier.resumes, [event | {"earlier": True} for event in earlier.events]
        self.train[:0] = [row for row in earlier.train if row["step"] <= step]
        self.evals[:0] = [row for row in earlier.evals if row["step"] <= step]
        self.samples[:0] = [row | {"writer": None} for row in earlier.samples if row["step"] <= step]


def load(path: Path) -> Run:
    """Return the run that `path` is in, or else the newest that it holds."""
    if _CHECKPOINT.fullmatch(path.name) or path.name in _RUN_FILES:
        path = path.parent if path.exists() else path
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder. Give the --output_dir of a run.")
    for root in (path, path / "run"):  # the second is the demo's
        versions = [(int(m[1]), child) for child in root.glob("v*-*") if (m := re.match(r"v(\d+)-", child.name))]
        folders = [root, *(child for _, child in sorted(versions))]
        if found := [folder for folder in folders if any((folder / name).exists() for name in _RUN_FILES)]:
            run = Run(found[-1])
            if len(found) > 1:
                run.notes.append(f"This is the newest of {len(found)} runs in {path}. Name another's folder to see it.")
            return run
    raise ConfigError(
        f"{path} holds no run: neither it nor a v0-... folder in it has {LOG}, args.json or omni_grpo/. "
        "Give the --output_dir of a run, once that has loaded its model."
    )


def _append(rows: list[Record], row: Record) -> None:
    """Append a row in the place of those from its step on: a step that comes again was redone after a resume."""
    while rows and rows[-1]["step"] >= row["step"]:
        rows.pop()
    rows.append(row)
