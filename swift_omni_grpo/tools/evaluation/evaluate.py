"""Runs an evaluation from start to end: it takes the plan, and writes the result file."""

import json
import random
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.progress import Progress

from swift_omni_grpo.errors import ConfigError, DataError, OmniGRPOError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.data.convert import digest
from swift_omni_grpo.tools.data.reader import listing
from swift_omni_grpo.tools.evaluation.answering import answer_batch
from swift_omni_grpo.tools.evaluation.figures import figures, require_by
from swift_omni_grpo.tools.evaluation.identity import have_digest
from swift_omni_grpo.tools.evaluation.plan import EvaluationPlan
from swift_omni_grpo.tools.evaluation.rescoring import can_rescore, rescore, scoring_version
from swift_omni_grpo.tools.evaluation.results import FORMAT, Record, Results, read_result
from swift_omni_grpo.tools.evaluation.terminal import progress_and_log
from swift_omni_grpo.utils.files import write_whole
from swift_omni_grpo.utils.recipe import as_flags, read_flags
from swift_omni_grpo.utils.secrets import without_secrets

_SAVE_EVERY = 60  # seconds, or twenty times what a saving takes
_MOST_BAD_ROWS = 32  # before the first good one, as with a wrong media root
_MAY_CHANGE = ("max_batch_size", "external_plugins", "device_map")


class Evaluation:
    """Answers and scores a plan's rows, and keeps the result file at `output` up to date."""

    def __init__(self, plan: EvaluationPlan, output: Path, by: Sequence[str], normalizer: str) -> None:
        self._plan, self._output, self._by, self._normalizer = plan, output, by, normalizer
        self._results = Results(plan.rewards)
        record = {"format": FORMAT, "complete": False, "checkpoint": plan.checkpoint, "dataset": plan.request.source}
        record |= {"importer": asdict(plan.request), "digest": digest(plan.rows), "num_samples": plan.num_samples}
        record |= {"scoring": scoring_version(), "flags": _without_keys(plan.flags), "tools": plan.tools}
        self._record: Record = record | {"rows_in_file": len(plan.rows) + len(plan.bad_rows), "notes": list(plan.notes)}

    def run(self, log: Path, resume: bool) -> Record:
        """Return the result without its rows. A run that ends early still writes the rows that it has scored."""
        earlier = self._earlier() if resume and self._output.exists() else None
        with progress_and_log(log) as progress:
            try:
                self._evaluate(earlier, progress)
                self._record["complete"] = True
            except Exception as error:
                traceback.print_exc()
                if isinstance(error, OmniGRPOError):
                    raise
                stage = progress.tasks[0].description
                raise OmniGRPOError(f"{stage} failed: {type(error).__name__}: {error}\nSee {log}.") from error
            finally:
                self._save()
        return self._record

    def _save(self) -> None:
        if self._results.rows:
            record = self._record
            record |= self._results.record() | {"notes": list(dict.fromkeys(record["notes"]))}
            record |= figures(record, self._by, self._normalizer)
            rows = record.pop("rows")
            text = json.dumps(record | {"rows": rows}, ensure_ascii=False, indent=2, default=str)
            write_whole(self._output, [text, "\n"])

    def _earlier(self) -> Record:
        """Return the stored result to resume from, or raise ConfigError if it is of another evaluation."""

        def about(one: Record, rewards: list[str]) -> Record:
            flags = read_flags(_without_keys(one["flags"]))  # an earlier release stored keys too
            flags |= {"num_samples": one.get("num_samples"), "reward_funcs": rewards}
            fixed = {f"--{name}": value for name, value in flags.items() if name not in _MAY_CHANGE}
            return fixed | {"tools": one.get("tools"), "rows": have_digest(self._plan.rows, one.get("digest"))}

        earlier = read_result(self._output)
        then, now = about(earlier, list(earlier["scores"])), about(self._record, self._plan.rewards)
        if changed := " and ".join(name for name in then | now if then.get(name) != now.get(name)):
            raise ConfigError(
                f"{self._output} is of another evaluation: its {changed} differ. Choose another --output."
            )
        return earlier

    def _evaluate(self, earlier: Record | None, progress: Progress) -> None:
        """Start ms-swift, then answer and score a batch at a time, so that an interruption keeps what is done."""
        task = progress.add_task("Starting ms-swift", total=None)
        from swift_omni_grpo.media import active_settings
        from swift_omni_grpo.tools.evaluation.model import SwiftModel, parse_arguments
        from swift_omni_grpo.tools.evaluation.preprocessing import preprocess
        from swift_omni_grpo.tools.evaluation.scorer import Scorer

        plan, results, notes = self._plan, self._results, self._record["notes"]
        args = parse_arguments(plan.flags)
        settings = Settings.load()  # only now has --model_kwargs reached the environment
        if settings.remember_media:  # the plugin has restored them already, but its notes went to the log
            notes += active_settings.restore(args)[1:]
        if plan.num_samples > 1 and not args.temperature:
            raise ConfigError("At --temperature 0 all of --num_samples would be one answer. Leave one of the two out.")
        self._record["max_new_tokens"], rows = args.max_new_tokens, plan.rows
        if args.val_dataset_sample and args.val_dataset_sample < len(rows):
            chosen = random.Random(args.data_seed).sample(rows, args.val_dataset_sample)
            rows = sorted(chosen, key=lambda row: row.index)
        rows, unread = preprocess(rows, args)
        results.bad_rows = plan.bad_rows + unread
        if not rows:
            raise DataError(
                f"{plan.request.source} holds no ms-swift rows:\n{listing(results.bad_rows)}\n"
                "`omni-grpo convert` says what other layouts need."
            )
        require_by(self._by, (row.values for row in rows))
        scorer = Scorer(plan.rewards, rows, vars(args) | plan.training, settings)
        if earlier:
            rows = results.restore(earlier, rows)
            notes[:0] = earlier["notes"]
            for name in plan.rewards if earlier.get("scoring") != scoring_version() else ():
                if can_rescore(name, results.rows):  # or the result would mix two releases' scores
                    notes += rescore(results.rows, name)
        if not rows:
            return
        progress.update(task, description="Loading the model")
        model = SwiftModel(args, plan.num_samples, plan.tools)
        if model.drops_video_audio and any(row.values.get("videos") for row in rows):
            notes.append("The model did not get the videos' audio. Set USE_AUDIO_IN_VIDEO=true if it should.")
        progress.reset(task, description="Answering", total=len(rows))
        due = time.monotonic() + _SAVE_EVERY
        for start in range(0, len(rows), model.batch_size):
            batch = rows[start : start + model.batch_size]
            answered, problems = answer_batch(model.answer, batch, plan.num_samples)
            results.bad_rows += problems
            results.reward_failures += scorer.score(answered)
            results.add(answered)
            if not results.rows and start + len(batch) >= min(_MOST_BAD_ROWS, len(rows)):
                bad = results.bad_rows
                raise DataError(f"None of the {len(bad)} rows tried could be answered:\n{listing(bad)}")
            progress.advance(task, len(batch))
            if (now := time.monotonic()) > due:  # so that even a kill loses little
                self._save()
                due = time.monotonic() + max(_SAVE_EVERY, 20 * (time.monotonic() - now))


def _without_keys(flags: list[str]) -> list[str]:
    return as_flags(without_secrets(read_flags(flags)))
