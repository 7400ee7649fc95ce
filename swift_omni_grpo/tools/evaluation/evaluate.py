"""Runs an evaluation from start to end: it takes the plan, and writes the result file."""

import json
import random
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.progress import Progress

from swift_omni_grpo.errors import ConfigError, DataError, OmniGRPOError
from swift_omni_grpo.tools.data.convert import digest
from swift_omni_grpo.tools.data.reader import listing
from swift_omni_grpo.tools.evaluation.answering import run
from swift_omni_grpo.tools.evaluation.figures import figures
from swift_omni_grpo.tools.evaluation.identity import have_digest
from swift_omni_grpo.tools.evaluation.plan import EvaluationPlan
from swift_omni_grpo.tools.evaluation.rescoring import can_rescore, rescored, scoring_version
from swift_omni_grpo.tools.evaluation.results import FORMAT, Results
from swift_omni_grpo.tools.evaluation.saved import read_result
from swift_omni_grpo.tools.evaluation.terminal import progress_alone
from swift_omni_grpo.utils.files import write_whole
from swift_omni_grpo.utils.recipe import as_flags, read_flags
from swift_omni_grpo.utils.secrets import without_secrets
from swift_omni_grpo.utils.wording import suggestion

_SAVE_EVERY = 60  # seconds, or twenty times what a saving takes
_MAY_CHANGE = ("--max_batch_size", "--external_plugins", "--device_map")


def evaluate_plan(plan: EvaluationPlan, output: Path, log: Path) -> dict[str, Any]:
    """Returns the result without its rows. A run that ends early still writes the rows that it has scored."""
    results, request = Results(plan.rewards), plan.request
    record = {"format": FORMAT, "complete": False, "checkpoint": plan.checkpoint, "dataset": request.source}
    record |= {"importer": asdict(request), "digest": digest(plan.rows), "num_samples": plan.wishes.num_samples}
    record["scoring"] = scoring_version()
    flags = _storable(plan.flags)
    record |= {"flags": flags, "rows_in_file": len(plan.rows) + len(plan.bad_rows), "notes": list(plan.notes)}
    earlier = _earlier(record, plan, output) if plan.wishes.resume and output.exists() else None

    def save() -> None:
        rows = results.row_records()
        record.update(results.summary())
        if rows:
            record.update(figures(record, rows, plan.wishes.by, plan.wishes.normalizer))
            write_whole(output, [json.dumps(record | {"rows": rows}, ensure_ascii=False, indent=2, default=str), "\n"])

    try:
        with progress_alone(log) as progress:
            try:
                _evaluate(plan, results, record, earlier, progress, save)
            except Exception as error:
                traceback.print_exc()
                if isinstance(error, OmniGRPOError):
                    raise
                stage = progress.tasks[0].description
                raise OmniGRPOError(f"{stage} failed: {type(error).__name__}: {error}\nSee {log}.") from error
        record["complete"] = True
    finally:
        save()
    return record


def _storable(flags: list[str]) -> list[str]:
    return as_flags(without_secrets(read_flags(flags)))


def _earlier(record: dict[str, Any], plan: EvaluationPlan, output: Path) -> dict[str, Any]:
    """Return the stored result to resume from, or raise ConfigError if it is of another evaluation."""
    earlier = read_result(output)

    def about(one: dict[str, Any], rewards: list[str]) -> dict[str, Any]:
        given = read_flags(_storable(one["flags"]))  # an earlier release stored keys too
        flags = {f"--{name}": value for name, value in given.items() if f"--{name}" not in _MAY_CHANGE}
        return flags | {
            "rows": have_digest(plan.rows, one.get("digest")),
            "--num_samples": one.get("num_samples"),
            "--reward_funcs": rewards,
        }

    then, now = about(earlier, list(earlier["scores"])), about(record, plan.rewards)
    if changed := [name for name in then | now if then.get(name) != now.get(name)]:
        raise ConfigError(
            f"{output} is of another evaluation: its {' and '.join(changed)} differ. Choose another --output."
        )
    for name in plan.rewards if earlier.get("scoring") != record["scoring"] else ():
        if can_rescore(name, earlier["rows"]):  # or the result would mix two releases' scores
            earlier["rows"], notes = rescored(earlier["rows"], name)
            earlier["notes"] += notes
    return earlier


def _evaluate(
    plan: EvaluationPlan,
    results: Results,
    record: dict[str, Any],
    earlier: Any,
    progress: Progress,
    save: Callable[[], None],
) -> None:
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
    if plan.wishes.num_samples > 1 and not args.temperature:
        raise ConfigError("At --temperature 0 all of --num_samples would be one answer. Leave one of the two out.")
    rows, unread = standardise(rows, args)
    results.bad_rows = plan.bad_rows + unread
    if not rows:
        raise DataError(
            f"{plan.request.source} holds no ms-swift rows:\n{listing(results.bad_rows)}\n"
            "`omni-grpo convert` says what other layouts need."
        )
    present = list(dict.fromkeys(name for row in rows for name in row.values))
    if absent := next((column for column in plan.wishes.by if column not in present), None):
        raise ConfigError(
            f"--by {absent} is no column. {suggestion(absent, present, 'The rows have ' + ', '.join(present))}"
        )
    scorer = Scorer(plan.rewards, rows, vars(args) | plan.training)
    if earlier:
        rows = results.restore(earlier, rows)
        record["notes"] = list(dict.fromkeys(earlier["notes"] + record["notes"]))
    if not rows:
        return
    progress.update(task, description="Loading the model")
    model = SwiftModel(args, plan.wishes.num_samples)
    without_audio = "The model did not get the videos' audio. Set USE_AUDIO_IN_VIDEO=true if it should."
    if (
        model.drops_video_audio
        and any(row.values.get("videos") for row in rows)
        and without_audio not in record["notes"]
    ):
        record["notes"].append(without_audio)
    progress.reset(task, description="Answering", total=len(rows))
    due = time.monotonic() + _SAVE_EVERY

    def advance(count: int) -> None:
        nonlocal due
        progress.advance(task, count)
        if (now := time.monotonic()) > due:  # so that even a kill loses little
            save()
            due = time.monotonic() + max(_SAVE_EVERY, 20 * (time.monotonic() - now))

    run(model, scorer, rows, results, advance)
