"""Follows a trainer through the files that it writes: a line a step, its warnings, and at the end its result."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.events import OPTIMIZATIONS
from swift_omni_grpo.utils.wording import on_and_off

# ms-swift warns of trust_remote_code for every model, whether or not it has any code.
_WARNING = re.compile(r"\[(?:WARNING|ERROR):swift\] (?!Loading .* trust_remote_code=True)(.*)")
_SHOWN = {"reward": "reward", "eval_reward": "eval reward", "kl": "KL", "grad_norm": "grad norm"}


@dataclass(frozen=True)
class Result:
    """The output of a finished run. `metrics` has a dict for each logged step, with its number under "step"."""

    output_dir: Path
    checkpoint: Path | None
    logs: Path
    metrics: list[dict[str, Any]] = field(repr=False)

    def curve(self, name: str) -> tuple[list[int], list[float]]:
        """Return a metric's steps and values, as `plot(*result.curve("reward"))` takes them."""
        rows = [row for row in self.metrics if name in row]
        if not rows:
            known = sorted({key for row in self.metrics for key in row})
            raise KeyError(f"No step logged {name!r}. There are: {', '.join(known) or 'none'}.")
        return [row["step"] for row in rows], [row[name] for row in rows]


class Progress:
    """Prints a trainer's new steps and warnings at each call of `show`, and collects its `Result`."""

    def __init__(self, log: Path, messages: notes.Notes, say: Callable[[str], None], verbose: bool) -> None:
        self._log, self._notes, self._say, self._verbose = log, messages, say, verbose
        self._bytes_read = {log: 0}
        self._warned: set[str] = set()
        self.result: Result | None = None  # until the trainer has read its arguments
        self.last_event: dict[str, Any] = {}  # of a stall or a pre-emption: neither leaves an error of the trainer's

    def show(self) -> None:
        """Print what the trainer has logged since the last call."""
        for line in self._new_lines(self._log):
            if self._verbose:
                self._say(line)
            elif (warning := _WARNING.search(line)) and warning[1] not in self._warned:
                self._warned.add(warning[1])
                self._say(f"warning: {warning[1]}")
        if self.result is None and (note := self._notes.read(notes.OUTPUT_DIR)):
            folder, sizes = json.loads(note)
            self.result = Result(Path(folder), None, self._log.parent, [])
            self._bytes_read |= {Path(folder, name): size for name, size in sizes.items()}
            self._say(f"Loading the model and the data. The output goes to {folder}")
        if self.result is None:
            return
        steps, events = (self.result.output_dir / name for name in notes.FOLLOWED)
        for event in map(json.loads, self._new_lines(events)):
            if event["event"] == OPTIMIZATIONS and not self._verbose:
                self._say(f"Optimizations:\n{on_and_off(event['ruled_out_by'], '  ')}")
            elif event["event"] in ("stall", "preempted"):
                self.last_event = self.last_event or event
        for line in self._new_lines(steps):
            try:
                self._add_row(self.result, json.loads(line))
            except (ValueError, TypeError) as error:  # not worth ending a run for
                self._say(f"warning: a line of logging.jsonl cannot be shown ({error}): {line[:200]}")

    def _add_row(self, result: Result, row: dict[str, Any]) -> None:
        """Add a row of logging.jsonl to the result, and print it if it is a step's."""
        if saved := row.get("last_model_checkpoint"):
            self.result = replace(result, checkpoint=Path(saved))
        position = row.get("global_step/max_steps") or row.get("iteration")  # the second is Megatron's
        if position is None or "train_runtime" in row:  # the closing summaries
            return
        result.metrics.append({"step": int(position.partition("/")[0]), **row})
        if not self._verbose:
            shown = [f"{title} {row[name]:.3g}" for name, title in _SHOWN.items() if row.get(name) is not None]
            self._say("  ".join([f"step {position}", *shown, f"{row.get('remaining_time', '?')} left"]))

    def _new_lines(self, path: Path) -> list[str]:
        """Return the complete lines that a file has gained, each without the progress bars that it overwrote."""
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(self._bytes_read[path])
            *lines, unfinished = file.read().split(b"\n")
            self._bytes_read[path] = file.tell() - len(unfinished)
        return [line.decode(errors="replace").rpartition("\r")[2] for line in lines]
