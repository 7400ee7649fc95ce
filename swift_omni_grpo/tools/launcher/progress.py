"""Follows a trainer through the files that it writes: a line a step, its warnings, and at the end its result."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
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


class Tail:
    """Reads the complete lines that a file has gained since the last read."""

    def __init__(self, path: Path, start: int = 0) -> None:
        self._path, self._position = path, start

    def lines(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self._position += len(text)
        return [line.rpartition("\r")[2] for line in text.decode(errors="replace").split("\n")[:-1]]


class Progress:
    """Prints a trainer's new steps and warnings at each call of `show`, and collects its `Result`."""

    def __init__(self, log: Path, messages: notes.Notes, say: Callable[[str], None], verbose: bool) -> None:
        self._log, self._notes, self._say, self._verbose = log, messages, say, verbose
        self._output = Tail(log)
        self._steps: Tail | None = None
        self._events: Tail | None = None
        self._warned: set[str] = set()
        self._metrics: list[dict[str, Any]] = []
        self._checkpoint: Path | None = None
        self.output_dir: Path | None = None
        self.last_event: dict[str, Any] = {}  # of a stall or a pre-emption: neither leaves an error of the trainer's

    def show(self) -> None:
        for line in self._output.lines():
            if self._verbose:
                self._say(line)
            elif (warning := _WARNING.search(line)) and warning[1] not in self._warned:
                self._warned.add(warning[1])
                self._say(f"warning: {warning[1]}")
        if self._steps is None and (note := self._notes.read(notes.OUTPUT_DIR)):
            folder, sizes = json.loads(note)
            self.output_dir = Path(folder)
            self._steps, self._events = (Tail(Path(folder, name), sizes[name]) for name in notes.FOLLOWED)
            self._say(f"Loading the model and the data. The output goes to {folder}")
        for event in map(json.loads, self._events.lines() if self._events else ()):
            if event["event"] == OPTIMIZATIONS and not self._verbose:
                self._say(f"Optimizations:\n{on_and_off(event['ruled_out_by'], '  ')}")
            elif event["event"] in ("stall", "preempted"):
                self.last_event = self.last_event or event
        for line in self._steps.lines() if self._steps else ():
            try:
                self._take(json.loads(line))
            except (ValueError, TypeError) as error:  # not worth ending a run for
                self._say(f"warning: a line of logging.jsonl cannot be shown ({error}): {line[:200]}")

    def result(self) -> Result:
        assert self.output_dir is not None  # a trainer that ends well has read its arguments
        return Result(self.output_dir, self._checkpoint, self._log.parent, self._metrics)

    def _take(self, row: dict[str, Any]) -> None:
        self._checkpoint = Path(saved) if (saved := row.get("last_model_checkpoint")) else self._checkpoint
        position = row.get("global_step/max_steps") or row.get("iteration")  # the second is Megatron's
        if position is None or "train_runtime" in row:  # the closing summaries
            return
        self._metrics.append({"step": int(position.partition("/")[0]), **row})
        if not self._verbose:
            shown = [f"{title} {row[name]:.3g}" for name, title in _SHOWN.items() if row.get(name) is not None]
            self._say("  ".join([f"step {position}", *shown, f"{row.get('remaining_time', '?')} left"]))
