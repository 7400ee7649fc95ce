"""Reads a batch's media before it is rolled out, and the next batch's while this one trains."""

import contextlib
from collections import Counter, deque
from copy import copy
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from swift.utils import get_logger

from swift_omni_grpo.errors import DataError, HostError, MediaError, OmniGRPOError
from swift_omni_grpo.host import media
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.media.engine import Result
from swift_omni_grpo.media.job import Clip, Job
from swift_omni_grpo.media.lookahead import Lookahead, Pairs
from swift_omni_grpo.media.quarantine import Quarantine
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.rows import RowFailure, prompt_key

logger = get_logger()


class MediaGate:
    def __init__(self, trainer: Any, args: Any, template: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._active = media.reads_for(template)
        folder, writes = Path(args.output_dir, "omni_grpo"), args.process_index == 0
        self.quarantine = Quarantine(folder, settings.max_quarantined, writes=writes)
        if isinstance(checkpoint := args.resume_from_checkpoint, str):
            self.quarantine.resume(Path(checkpoint).resolve().parent / "omni_grpo")
        self._pairs: Pairs = deque(maxlen=64)  # the data loader runs some batches ahead of the trainer
        self._next_rows: list[Any] = []
        self._oddities: Counter[str] = Counter()
        if self._active:
            media.engine().pool.start()

    def watch(self, sampler: Any) -> Any:
        if not (self._active and self._settings.prefetch):
            return sampler
        return Lookahead(sampler, sampler.batch_size * sampler.mini_repeat_count, sampler.repeat_count, self._pairs)

    def expect(self, rows: list[Any]) -> None:
        """Find the batch that follows `rows`, and start on this one. `prefetch` then starts on that one."""
        self._start(rows)
        dataset, first = self._trainer.train_dataset, self._trainer.accelerator.process_index * len(rows)
        mine, ends = slice(first, first + len(rows)), [prompt_key(rows[0]), prompt_key(rows[-1])]
        for position, (batch, following) in enumerate(self._pairs if self._trainer.model.training else ()):
            if batch[mine] and [prompt_key(dataset[batch[mine][end]]) for end in (0, -1)] == ends:
                self._next_rows = [dataset[index] for index in dict.fromkeys(following[mine])]
                for _ in range(position + 1):
                    self._pairs.popleft()
                return

    def prefetch(self) -> None:
        rows, self._next_rows = self._next_rows, []
        self._start(rows)

    def screen(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Mark each sample that cannot be asked, or whose media cannot be read. All ranks must call it."""
        trainer = self._trainer
        keys = [prompt_key(sample.as_row()) for sample in samples]
        plans: dict[str, list[Job]] = {}
        failures: dict[str, RowFailure | None] = {}
        for key, sample in dict(zip(keys, samples, strict=True)).items():
            try:
                plans[key] = plan(trainer.template, sample)
            except DataError as error:
                failures[key] = RowFailure("unusable", str(error))
        if self._active:
            failures |= self._read(plans)
        for key, sample in zip(keys, samples, strict=True):
            if not (trainer.use_fast_infer or key in failures):  # vLLM's side reports this itself, at no extra cost
                failures[key] = _unencodable(trainer.template, sample)
            sample.rollout_failure = failures.get(key) or sample.rollout_failure
        return samples

    def _read(self, plans: dict[str, list[Job]]) -> dict[str, RowFailure]:
        trainer = self._trainer
        known = {key: self._quarantined(jobs) for key, jobs in plans.items()}
        wanted = [job for key, jobs in plans.items() if not known[key] for job in jobs]
        with trainer.watchdog.phase("decode"):
            results = iter(media.engine().read(wanted, trainer.watchdog.tick))
        failures, verdicts = {}, []
        for key, jobs in plans.items():
            mine = known[key] or [(job, next(results)) for job in jobs]
            clips = [(job.name, clip.made_up_sound, clip.damaged) for job, clip in mine if isinstance(clip, Clip)]
            if errors := [(job, result) for job, result in mine if isinstance(result, MediaError)]:
                failures[key] = _failure(errors)
            elif jobs:
                verdicts.append((key, clips))
        for clips in dict(gather_object(verdicts)).values():
            for name, silent, damaged in clips:
                self._oddities.update(silent_videos=silent, damaged_media=damaged)
                if damaged:
                    logger.warning_once(f"{name} is damaged. It is read as a player plays it.", hash_id=name)
            if trainer.model.training:
                self.quarantine.passed()
        return failures

    def take_metrics(self, server_counts: Counter[str]) -> dict[str, float]:
        """Since the last rollout, over all ranks and servers."""
        if not self._active:
            return {}
        counts = sum(gather_object([media.engine().take_counts() + server_counts]), Counter[str]())
        oddities, self._oddities = self._oddities, Counter()
        return {
            "omni/decodes": counts["decodes"],
            "omni/cache_hits": counts["cache_hits"],
            "omni/silent_videos": oddities["silent_videos"],
            "omni/damaged_media": oddities["damaged_media"],
        }

    def _start(self, rows: list[Any]) -> None:
        for row in {prompt_key(row): row for row in rows}.values() if self._active else ():
            with contextlib.suppress(DataError):  # `screen` reports it, when the row's turn comes
                jobs = plan(self._trainer.template, OmniSample.from_row(row))
                if not self._quarantined(jobs):
                    media.engine().start(jobs)

    def _quarantined(self, jobs: list[Job]) -> list[tuple[Job, Result]]:
        verdicts = ((job, self.quarantine.verdict(source, job.use)) for job in jobs for source in job.sources)
        return [(job, verdict) for job, verdict in verdicts if verdict]


def plan(template: Any, sample: OmniSample) -> list[Job]:
    """What to read for a row. Raises DataError if it could not reach vLLM. The doctor sends its rows here too."""
    try:
        sample.to_infer_request()
        return media.jobs_of_row(template, sample.as_row()) if media.reads_for(template) else []
    except OmniGRPOError:
        raise
    except Exception as error:  # ms-swift checks a row with assertions, or not at all
        raise DataError(f"ms-swift cannot make a request of it ({type(error).__name__}: {error!s:.300})") from error


def _unencodable(template: Any, sample: OmniSample) -> RowFailure | None:
    template = copy(template)
    template.mode, template.max_length = "transformers", None
    try:
        template.encode(sample.as_row())
    except HostError:
        raise
    except Exception as error:
        return RowFailure.unencodable(error)
    return None


def _failure(errors: list[tuple[Job, MediaError]]) -> RowFailure:
    sources = {source.name: source for job, _ in errors for source in job.sources}
    files = tuple(
        (e.file, sources[e.file].identity() if e.file in sources else "", job.use, e.reason) for job, e in errors
    )
    return RowFailure("media", "; ".join(str(error) for _, error in errors), files)
