"""Defines the command line of `omni-grpo selftest`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Run(str, Enum):
    colocate = "colocate"
    server = "server"
    savings = "savings"
    teacher = "teacher"
    ranks = "ranks"
    megatron = "megatron"
    megatron_savings = "megatron-savings"


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def selftest(
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON, not as a table.")] = False,
    only: Annotated[list[Run] | None, typer.Option(help="Make this run alone. May be repeated.")] = None,
    dtype: Annotated[Precision | None, typer.Option(show_default="bfloat16 on a GPU, float32 on a CPU")] = None,
    plugin: Annotated[list[Path] | None, typer.Option(exists=True, help="Load a plugin of yours in each run.")] = None,
) -> None:
    """Test the plugin on this machine's devices with a miniature model. Downloads nothing, and exits 1 on a failure."""
    from swift_omni_grpo.tools.selftest.result import self_test, table

    names, plugins = [run.value for run in only or Run], [str(path.absolute()) for path in plugin or ()]
    result = self_test(names, dtype and dtype.value, plugins, lambda line: typer.echo(line, err=True))
    typer.echo(json.dumps(result, indent=2) if as_json else table(result))
    raise typer.Exit(0 if result["ok"] else 1)
