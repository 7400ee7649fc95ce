"""Defines the command lines of `omni-grpo eval`, `compare` and `filter`."""

import json
import os
import time
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.data.command import SOURCES, Columns, Instruction, MediaRoot, Overwrite, Split, Subset, Task

By = Annotated[list[str] | None, typer.Option(help="Also give the figures for each value of this column.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON, not as a table.")]
_NORMALIZER = "For corpus WER and CER: the rewards' own, one of Whisper's two, or none."


class Normalizer(str, Enum):
    standard = "standard"
    english = "english"
    basic = "basic"
    none = "none"


def evaluate(
    context: typer.Context,
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's or a LoRA adapter's folder, or a model id.")],
    dataset: Annotated[str, typer.Option(help=f"Held-out ms-swift rows, or what `convert` reads: {SOURCES}")],
    output: Annotated[
        Path | None, typer.Option(help="The result file. The log goes beside it.", show_default="eval-NAME-TIME.json")
    ] = None,
    by: By = None,
    num_samples: Annotated[
        int, typer.Option("--num_samples", "--num-samples", min=1, help="Answers for each row.")
    ] = 1,
    normalizer: Annotated[Normalizer, typer.Option(help=_NORMALIZER)] = Normalizer.standard,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the answers that --output has, if it exists.")] = False,
    overwrite: Overwrite = False,
    split: Split = None,
    subset: Subset = None,
    columns: Columns = None,
    media_root: MediaRoot = None,
    instruction: Instruction = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint on held-out rows: as they are, with the audio muted, and with the image blanked.

    Also takes --reward_funcs NAME..., --external_plugins FILE..., --multi_turn_scheduler omni_tools and --max_turns N,
    which default to the checkpoint's own. It takes the flags of `swift infer` too, such as --max_batch_size 32 or
    --infer_backend vllm.
    """
    from swift_omni_grpo.tools.data.convert import Request, source_files
    from swift_omni_grpo.tools.data.names import read_columns
    from swift_omni_grpo.tools.data.writing import media_folder
    from swift_omni_grpo.tools.evaluation.evaluate import Evaluation
    from swift_omni_grpo.tools.evaluation.plan import EvaluationPlan
    from swift_omni_grpo.tools.evaluation.terminal import format_result
    from swift_omni_grpo.utils.files import require_free

    if resume and not output:
        raise ConfigError("--resume needs --output, the result to go on with.")
    if resume and overwrite:
        raise ConfigError("--resume keeps an earlier result's answers, and --overwrite drops them. Give one of them.")
    path = Path(dataset).expanduser()
    source = str(path.absolute()) if path.exists() or "*" in dataset else dataset
    root = os.path.abspath(media_root.expanduser()) if media_root else None
    request = Request(source, split, subset, read_columns(columns), root, instruction=instruction, task=task)
    if output:
        output, remedy = output.expanduser(), "Go on with it with --resume. "
        require_free(output, source_files(request), overwrite=overwrite or resume, remedy=remedy)
    default = Path(f"eval-{Path(checkpoint).absolute().name}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    plan = EvaluationPlan(checkpoint, request, context.args, num_samples, media_folder(output or default))
    output = output or _reserve(default)
    require_free(output, plan.files_read(output), overwrite=True)
    require_free(log := _log_of(output), [path], overwrite=True)  # which is only added to
    typer.echo(f"Evaluating {checkpoint}. Answers go to {output}, and ms-swift's messages to {log}.", err=True)
    record = Evaluation(plan, output, by or (), normalizer.value).run(log, resume)
    typer.echo(json.dumps(record, indent=2) if as_json else format_result(record))


def _log_of(output: Path) -> Path:
    return output.with_name(f"{output.name.removesuffix('.json')}.log")


def _reserve(name: Path, number: int = 1) -> Path:
    """Return a name that no other evaluation has, not even one that began in the same second. Its log holds it."""
    output = name.with_stem(f"{name.stem}-{number}") if number > 1 else name
    try:
        _log_of(output).touch(exist_ok=False)
    except FileExistsError:
        return _reserve(name, number + 1)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
    return output


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="A result of `omni-grpo eval`, such as the base model's.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another, on the same rows.")],
    by: By = None,
    condition: Annotated[str, typer.Option(help="whole, no_tools, muted or blanked.")] = "whole",
    figure: Annotated[
        str | None, typer.Option(help="By which to judge.", show_default="the first reward for correctness")
    ] = None,
    normalizer: Annotated[Normalizer | None, typer.Option(help=_NORMALIZER, show_default="the results'")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether B is better than A, with the paired differences, their 95% intervals, and the rows that changed."""
    from swift_omni_grpo.tools.evaluation import comparison, results, terminal

    before, after = results.read_result(first.expanduser()), results.read_result(second.expanduser())
    record = comparison.compare(before, after, by or (), condition, figure, normalizer and normalizer.value)
    typer.echo(json.dumps(record, indent=2) if as_json else terminal.format_comparison(record))


def filter_rows(
    result: Annotated[Path, typer.Argument(help="A result of `omni-grpo eval --num_samples N` on the training rows.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    reward: Annotated[str | None, typer.Option(help="By which to judge.", show_default="the result's first")] = None,
    drop_muted: Annotated[bool, typer.Option("--drop-muted", help="Drop rows that score as well muted.")] = False,
    drop_blanked: Annotated[bool, typer.Option("--drop-blanked", help="Drop rows that score as well blanked.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Keep the rows that can teach: those that the model sometimes gets right."""
    from swift_omni_grpo.tools.evaluation.filtering import write_kept

    without = ["muted"] * drop_muted + ["blanked"] * drop_blanked
    summary = write_kept(result.expanduser(), output.expanduser(), reward, without, overwrite)
    typer.echo(f"Wrote {output}. {summary}")
