"""What `omni-grpo eval` shows, and what it keeps off the terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.data.reader import Problem, listing
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE


@contextlib.contextmanager
def progress_alone(log: Path) -> Iterator[Progress]:
    """A progress bar on stderr. All else that this process and its children print meanwhile goes to `log`."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        sink = log.open("a", encoding="utf-8", errors="replace", buffering=1)
    except OSError as error:
        raise ConfigError(f"Cannot write {log}: {error.strerror}. Choose another place with --output.") from error
    with sink, open(os.dup(2), "w") as screen, contextlib.ExitStack() as undo:
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):  # descriptors, because native code prints too
            stream.flush()
            saved = os.dup(number)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, number)
            undo.callback(stream.flush)
            os.dup2(sink.fileno(), number)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        console = Console(file=screen)
        options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
        with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:
            yield progress


def show(record: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    numbers = (Column(name, justify="right") for name in record["conditions"])
    table = Table(Column("reward", overflow="fold"), *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for reward, scores in record["scores"].items():
        table.add_row(reward, *map(_cell, scores.values()))
    console.print(table)
    console.print("", *_remarks(record), sep="\n", soft_wrap=True)


def _cell(score: Mapping[str, Any]) -> str:
    mean = "none" if score["mean"] is None else f"{score['mean']:.3f}"
    return f"{mean} ({score['missing']} missing)" if score["missing"] else mean


def _remarks(record: Mapping[str, Any]) -> Iterator[str]:
    rows, conditions = record["rows_scored"], record["conditions"]
    yield f"Means over {rows} of the file's {record['rows_in_file']} rows."
    for name, modality in HIDES.items():
        if name in record["left_out"]:
            yield f"Not {name}: {record['left_out'][name]}."
        elif (changed := conditions[name]["rows"]) < rows:
            yield f"{changed} of them were {name}; the others have no {modality}, and keep their answer."
    if (cut := conditions[WHOLE]["cut_off"]) and record["max_new_tokens"] > 1:
        yield f"{cut} answers were cut off at --max_new_tokens {record['max_new_tokens']}."
    for title, key in (("Rows that could not be answered", "bad_rows"), ("Rewards that failed", "reward_failures")):
        if record[key]:
            yield f"{title} ({len(record[key])}):\n{listing([Problem(**problem) for problem in record[key]])}"
    yield from record["notes"]
