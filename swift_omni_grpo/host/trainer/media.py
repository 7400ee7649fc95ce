"""Reads a batch's media before it is rolled out, and the next batch's while this one trains."""

from collections import Counter, deque
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.host import media
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.media.job import Clip, Job
from swift_omni_grpo.media.lookahead import Lookahead, Pairs
from swift_omni_grpo.media.quarantine import Quarantine
from swift_omni_grpo.rollout.prompts import RowFailure, prompt_key
from swift_omni_grpo.settings import Settings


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
        self._silent = 0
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
        """Mark each sample whose media cannot be read. All ranks must call it."""
        if not self._active:
            return samples
        trainer = self._trainer
        keys = [prompt_key(sample.as_row()) for sample in samples]
        rows = {key: sample.as_row() for key, sample in zip(keys, samples, strict=True)}
        plans = {key: media.jobs_of_row(trainer.template, row) for key, row in rows.items()}
        known = {key: self._quarantined(jobs) for key, jobs in plans.items()}
        wanted = [job for key, jobs in plans.items() if not known[key] for job in jobs]
        with trainer.watchdog.phase("decode"):
            results = iter(media.engine().read(wanted, trainer.watchdog.tick))
        failures, verdicts = {}, []
        for key, jobs in plans.items():
            mine = [known[key]] if known[key] else [next(results) for _ in jobs]
            errors = [result for result in mine if isinstance(result, MediaError)]
            failures[key] = _failure(errors, jobs) if errors else None
            if jobs and not errors:
                verdicts.append((key, sum(isinstance(result, Clip) and result.made_up_sound for result in mine)))
        for silent in dict(gather_object(verdicts)).values():
            self._silent += silent
            if trainer.model.training:
                self.quarantine.passed()
        for key, sample in zip(keys, samples, strict=True):
            sample.rollout_failure = failures[key] or sample.rollout_failure
        return samples

    def take_metrics(self, server_counts: Counter[str]) -> dict[str, float]:
        """Since the last rollout, over all ranks and servers."""
        if not self._active:
            return {}
        counts = sum(gather_object([media.engine().take_counts() + server_counts]), Counter[str]())
        silent, self._silent = self._silent, 0
        return {
            "omni/decodes": counts["decodes"],
            "omni/cache_hits": counts["cache_hits"],
            "omni/silent_videos": silent,
        }

    def _start(self, rows: list[Any]) -> None:
        for row in {prompt_key(row): row for row in rows}.values() if self._active else ():
            jobs = media.jobs_of_row(self._trainer.template, row)
            if not self._quarantined(jobs):
                media.engine().start(jobs)

    def _quarantined(self, jobs: list[Job]) -> MediaError | None:
        return next(filter(None, (self.quarantine.verdict(source) for job in jobs for source in job.sources)), None)


def _failure(errors: list[MediaError], jobs: list[Job]) -> RowFailure:
    sources = {source.name: source for job in jobs for source in job.sources}
    files = tuple((e.file, sources[e.file].identity() if e.file in sources else "", e.reason) for e in errors)
    return RowFailure("media", "; ".join(map(str, errors)), files)
