"""Runs every check on a recipe: those on text and metadata here, those that need ms-swift in a child process."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor.environment import check_packages
from swift_omni_grpo.tools.doctor.findings import Diagnosis, Finding, Findings, error, note
from swift_omni_grpo.tools.doctor.spelling import check_spelling
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.processes import Child
from swift_omni_grpo.utils.recipe import Recipe

_SILENCE = 900  # seconds; the child's own waits have deadlines, but a plugin or a decoder can hold its GIL
_CHILD_ONLY = {
    "OMNI_GRPO_CACHE_GB": "0",  # a pass over the whole set would evict a running job's clips
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # or `datasets` reports each local file to the hub
}


def doctor(recipe: str | Path, *flags: str, rows: int | None = None) -> Diagnosis:
    """Check a recipe, with ms-swift's flags laid over it. Loads no weights, and changes nothing in this process.

    With `rows`, the media, lengths and rewards of only that many rows are checked, spread over the set.
    """
    findings = list(check_packages())
    try:
        loaded = Recipe.load(recipe, [str(flag) for flag in flags])
    except ConfigError as problem:
        return Diagnosis(str(recipe), [*findings, error("recipe-unreadable", str(problem))])
    findings += check_spelling(loaded)
    if (versions.installed("ms-swift") or "").startswith(("2.", "3.")):
        findings.append(note("skipped", "The keys, the model, the data and the server wait for ms-swift 4."))
    else:
        findings += _in_child(loaded, rows)
    return Diagnosis.of(str(recipe), findings)


def _in_child(recipe: Recipe, rows: int | None) -> Findings:
    """Yield the findings of the checks that need ms-swift, which run in a child process.

    ms-swift reads variables as it is imported, and its plugins patch the process for good.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (console.is_terminal or console.is_jupyter)
    bar = Progress(*columns, console=console, transient=True, disable=hidden)
    with tempfile.TemporaryDirectory(prefix="omni-grpo-doctor-") as folder:
        log, replies = Path(folder, "log"), Path(folder, "replies")
        replies.touch()
        request = [str(replies), str(rows or 0), str(recipe.path), *recipe.flags]
        command = [sys.executable, "-m", "swift_omni_grpo.tools.doctor", *request]
        try:
            child = Child(command, env=recipe.environ | _CHILD_ONLY, log=log)
        except ValueError as problem:
            yield error("bad-value", f"ENV cannot be set: {problem}.", "Write each variable as `NAME: value`.")
            return
        stage = "Importing ms-swift"
        with child, bar:
            task = bar.add_task(stage, total=None)
            for reply in _follow(replies, child):
                if "finding" in reply:
                    yield Finding(**reply["finding"])
                elif "progress" in reply:
                    stage, done, total = reply["progress"]
                    bar.update(task, description=stage, completed=done, total=total)
                else:
                    return
            code = child.process.poll()
        outcome = f"made no progress for {_SILENCE} s" if code is None else f"ended with exit code {code}"
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        yield error(
            "doctor-stopped",
            f"The checks {outcome} at '{stage}', and the rest were skipped. The last output was: {last[-400:]}",
            "A run would stop at the same place. Fix that, and run the doctor again.",
        )


def _follow(path: Path, child: Child) -> Iterator[dict]:
    """Yield the child's replies, until it ends or sends none for `_SILENCE` seconds."""
    last_reply, pending = time.monotonic(), ""
    with path.open() as file:
        while time.monotonic() - last_reply < _SILENCE:
            ended = child.process.poll() is not None
            *lines, pending = (pending + file.read()).split("\n")
            yield from map(json.loads, lines)
            if ended:
                return
            last_reply = time.monotonic() if lines else last_reply
            time.sleep(0.1)
