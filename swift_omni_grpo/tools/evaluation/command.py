"""`omni-grpo eval`."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer


def evaluate(
    context: typer.Context,
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's or a LoRA adapter's folder, or a model id.")],
    dataset: Annotated[Path, typer.Option(help="Held-out ms-swift rows: JSON or JSON Lines.")],
    output: Annotated[
        Path | None, typer.Option(help="The result file. The log goes beside it.", show_default="eval-NAME-TIME.json")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON, not as a table.")] = False,
) -> None:
    """Score a checkpoint on held-out rows: as they are, with the sound muted, and with the picture blanked.

    Also takes --reward_funcs NAME... and --external_plugins FILE..., which default to the checkpoint's own,
    and the flags of `swift infer`, such as --max_batch_size 8 or --infer_backend vllm.
    """
    from swift_omni_grpo.settings import Settings
    from swift_omni_grpo.tools.evaluation.evaluate import evaluate_plan
    from swift_omni_grpo.tools.evaluation.plan import make_plan
    from swift_omni_grpo.tools.evaluation.terminal import show
    from swift_omni_grpo.utils.files import require_apart

    Settings.load()
    plan = make_plan(checkpoint, dataset.expanduser().absolute(), context.args)
    name = f"eval-{Path(plan.checkpoint).name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    output = output.expanduser() if output else Path(name)
    require_apart(output, plan.dataset)
    log = output.with_name(f"{output.name.removesuffix('.json')}.log")
    require_apart(log, plan.dataset)
    typer.echo(f"Evaluating {checkpoint}. Answers go to {output}, and ms-swift's messages to {log}.", err=True)
    record = evaluate_plan(plan, output, log)
    if as_json:
        typer.echo(json.dumps(record, indent=2))
    else:
        show(record)
