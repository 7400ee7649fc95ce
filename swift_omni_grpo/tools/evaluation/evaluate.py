"""An evaluation from start to end: the plan in, the result file out."""

import json
import random
import traceback
from pathlib import Path
from typing import Any

from rich.progress import Progress

from swift_omni_grpo.errors import DataError, OmniGRPOError
from swift_omni_grpo.tools.data.reader import listing
from swift_omni_grpo.tools.evaluation.answering import run
from swift_omni_grpo.tools.evaluation.plan import Plan
from swift_omni_grpo.tools.evaluation.results import FORMAT, Results
from swift_omni_grpo.tools.evaluation.terminal import progress_alone
from swift_omni_grpo.utils.files import write_whole


def evaluate_plan(plan: Plan, output: Path, log: Path) -> dict[str, Any]:
    """Returns the result without its rows. A run that ends early still writes the rows that it has scored."""
    results = Results(plan.rewards)
    record = {"format": FORMAT, "complete": False, "checkpoint": plan.checkpoint, "dataset": str(plan.dataset)}
    record |= {"flags": plan.flags, "rows_in_file": len(plan.rows), "notes": list(plan.notes)}
    try:
        with progress_alone(log) as progress:
            try:
                _evaluate(plan, results, record, progress)
            except Exception as error:
                traceback.print_exc()
                if isinstance(error, OmniGRPOError):
                    raise
                stage = progress.tasks[0].description
                raise OmniGRPOError(f"{stage} failed: {type(error).__name__}: {error}\nSee {log}.") from error
        record["complete"] = True
    finally:
        record |= results.summary()
        if results.rows:
            text = json.dumps(record | {"rows": results.row_records()}, ensure_ascii=False, indent=2)
            write_whole(output, [text, "\n"])
    return record


def _evaluate(plan: Plan, results: Results, record: dict[str, Any], progress: Progress) -> None:
    task = progress.add_task("Starting ms-swift", total=None)
    from swift_omni_grpo.tools.evaluation.model import SwiftModel, parse_arguments
    from swift_omni_grpo.tools.evaluation.preprocessing import standardise
    from swift_omni_grpo.tools.evaluation.scorer import Scorer

    args, notes = parse_arguments(plan.flags)
    record |= {"max_new_tokens": args.max_new_tokens, "notes": plan.notes + notes}
    rows = plan.rows
    if args.val_dataset_sample and args.val_dataset_sample < len(rows):
        chosen = random.Random(args.data_seed).sample(range(len(rows)), args.val_dataset_sample)
        rows = [rows[index] for index in sorted(chosen)]
    rows, results.bad_rows = standardise(rows, args)
    if not rows:
        raise DataError(
            f"{plan.dataset} holds no ms-swift rows:\n{listing(results.bad_rows)}\n"
            "For a published format, run `omni-grpo convert` first."
        )
    scorer = Scorer(plan.rewards, rows, vars(args) | plan.training)
    progress.update(task, description="Loading the model")
    model = SwiftModel(args)
    if model.is_deaf_to_videos and any(row.values.get("videos") for row in rows):
        record["notes"].append("The model did not hear the videos. Set USE_AUDIO_IN_VIDEO=true if it should.")
    progress.reset(task, description="Answering", total=len(rows))
    run(model, scorer, rows, results, lambda count: progress.advance(task, count))
