"""Formats the results of `omni-grpo eval` and `compare`, and keeps other output off the terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.data.reader import Problem, listing
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE, Record

_CHANGED = 10  # rows that `compare` lists


@contextlib.contextmanager
def progress_and_log(log: Path) -> Iterator[Progress]:
    """Yield a progress bar on stderr, while all else that this process and its children print goes to `log`."""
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


def format_result(record: Record) -> str:
    """Return each figure under each condition, with the 95% interval for the unaltered rows, and then remarks."""

    def table_rows(part: Record) -> Iterator[list[str]]:
        for name, figures in part["figures"].items():
            scores = part.get("scores", {}).get(name, {})
            values = [_cell(one["value"], scores.get(under, {}).get("missing")) for under, one in figures.items()]
            if figures[WHOLE]["value"] is not None or name in record["scores"]:
                yield [name, *values, _interval(figures[WHOLE]["interval"])]

    return "\n".join([*_tables(record, [*record["conditions"], "95% of whole"], table_rows), *_remarks(record)])


def format_comparison(record: Record) -> str:
    """Return the paired differences, the first rows that changed, and last the verdict."""

    def table_rows(part: Record) -> Iterator[list[str]]:
        for name, one in part["differences"].items():
            values = [_cell(one["first"]), _cell(one["second"]), f"{one['difference']:+.3f}"]
            yield [name, *values, _interval(one["interval"], "+")]

    lines = ["A: {}\nB: {}\n".format(*record["checkpoints"]), *_tables(record, ["A", "B", "B - A", "95%"], table_rows)]
    lines.append(f"Paired over {record['rows']} rows, {record['condition']}.")
    lines += [*_clustering(record["rows"], record["clips"]), *record["notes"]]
    lines += [_one_answer(letter, one) for letter, one in zip("AB", record["one_answer"], strict=True) if one]
    if any(record["unpaired"]):
        lines.append("Left out: {} rows that only A has, and {} that only B has.".format(*record["unpaired"]))
    changed = record["changed"]
    more = f"; --json lists all. The first {_CHANGED}:" if len(changed) > _CHANGED else "."
    lines.append(f"{len(changed)} rows changed their score{more}")
    for row in changed[:_CHANGED]:
        scores = ", ".join(f"{name} {a:.3g} to {b:.3g}" for name, (a, b) in row["scores"].items())
        first, second = (repr(text[-40:]) for text in row["completions"])
        lines.append(f"  {row['id'] or 'line ' + str(row['line'])}: {scores}; {first} to {second}")
    return "\n".join([*lines, "", record["verdict"]["sentence"]])


def _tables(record: Record, headings: list[str], table_rows: Callable[[Record], Iterator[list[str]]]) -> Iterator[str]:
    """Yield the table of all rows, and one for each column of `--by`."""
    yield _table(["reward"], headings, table_rows(record))
    for column, groups in record["by"].items():
        rows = [[f"{value} ({part['rows']})", *row] for value, part in groups.items() for row in table_rows(part)]
        yield _table([column, "reward"], headings, rows)


def _table(texts: list[str], numbers: list[str], rows: Iterable[list[str]]) -> str:
    columns = [*(Column(name, overflow="fold") for name in texts), *(Column(name, justify="right") for name in numbers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(highlight=False, markup=False, emoji=False, width=200)  # so that no figure is broken in two
    with console.capture() as captured:
        console.print(table)
    return captured.get()


def _cell(value: float | None, missing: int | None = None) -> str:
    return ("none" if value is None else f"{value:.3f}") + (f" ({missing} missing)" if missing else "")


def _interval(ends: list[float] | None, sign: str = "") -> str:
    return " to ".join(f"{end:{sign}.3f}" for end in ends or ())


def _clustering(rows: int, clips: int) -> Iterator[str]:
    if clips == 1:
        yield "All rows are of one clip, which gives no interval."
    elif clips < rows:
        yield f"The rows are of {clips} clips, by which the intervals are clustered."


def _one_answer(who: str, found: Record) -> str:
    answer = repr(found["answer"][:60]) if found["answer"] else "no final answer"
    return f"Warning: {who} gives nearly one answer to everything: {answer}, {found['share']:.0%} of the time."


def _remarks(record: Record) -> Iterator[str]:
    rows, conditions = record["rows_scored"], record["conditions"]
    yield f"Means over {rows} of the file's {record['rows_in_file']} rows."
    yield from _clustering(rows, record["clips"])
    if record["one_answer"]:
        yield _one_answer("the model", record["one_answer"])
    if record["normalizer"]:
        yield f"wer and cer are all errors over all references' lengths (--normalizer {record['normalizer']})."
    for name, modality in HIDES.items():
        if name in record["left_out"]:
            yield f"Not {name}: {record['left_out'][name]}."
        elif (changed := conditions[name]["rows"]) < rows:
            yield f"{changed} of them were {name}; the others have no {modality}, and keep their answer."
    if made := conditions[WHOLE].get("tool_calls"):
        yield (
            f"With tools, an answer made {made['mean']:.2f} calls on average. {made['bad']} were bad, "
            f"and in {made['failed']} the tool failed."
        )
    if (cut := conditions[WHOLE]["cut_off"]) and record["max_new_tokens"] > 1:
        yield f"{cut} answers were cut off at --max_new_tokens {record['max_new_tokens']}."
    for title, key in (("Rows that could not be answered", "bad_rows"), ("Rewards that failed", "reward_failures")):
        if record[key]:
            yield f"{title} ({len(record[key])}):\n{listing([Problem(**problem) for problem in record[key]])}"
    yield from record["notes"]
