"""Reads a batch's media before it is rolled out, and the next batch's while this one trains."""

import contextlib
from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import DataError, MediaError, OmniGRPOError, UpstreamError
from swift_omni_grpo.media import reading
from swift_omni_grpo.media.job import Job
from swift_omni_grpo.media.lookahead import Lookahead, Pairs
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.media.quarantine import Quarantine
from swift_omni_grpo.media.reach import MediaReach
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.checkpoints import resumed_from
from swift_omni_grpo.utils.rows import RowFailure, prompt_key
from swift_omni_grpo.utils.upstream import logger

if TYPE_CHECKING:
    from swift.template import Template

_METRICS = ("omni/decodes", "omni/cache_hits", "omni/silent_videos", "omni/damaged_media")


class MediaGate:
    """Prefetches a trainer's media, and marks the samples whose media cannot be read before they are rolled out."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._active = backend, reading.reads_for(backend.template)
        self.quarantine = Quarantine(backend.events.folder, backend.settings.max_quarantined, writes=backend.rank == 0)
        if checkpoint := resumed_from(vars(backend.args)):
            self.quarantine.resume(Path(checkpoint).resolve().parent / "omni_grpo")
        self._pairs: Pairs = deque(maxlen=64)  # the data loader runs some batches ahead of the trainer
        self._reach = MediaReach(backend.template)
        self._next_rows: list[Any] = []
        self._counts: Counter[str] = Counter()  # already over all ranks
        if self._active:
            reading.engine().pool.start()

    def watch(self, sampler: Any, batch_size: int, repeats: int) -> Any:
        """Wrap a data sampler so that its next batch can be prefetched.

        A rollout takes `batch_size` of the sampler's items, which are indices or lists of indices.
        """
        if not (self._active and self._backend.settings.prefetch):
            return sampler
        return Lookahead(sampler, batch_size, repeats, self._pairs)

    def expect(self, rows: list[Any], first: int) -> None:
        """Start decoding the media of `rows`, and find this rank's rows in the next batch, for `prefetch`.

        `rows` begin at index `first` in the sampler's batch.
        """
        self._start(rows)
        dataset = self._backend.dataset
        mine, ends = slice(first, first + len(rows)), [prompt_key(rows[0]), prompt_key(rows[-1])]
        for position, (batch, following) in enumerate(self._pairs if self._backend.training else ()):
            if batch[mine] and [prompt_key(dataset[batch[mine][end]]) for end in (0, -1)] == ends:
                self._next_rows = [dataset[index] for index in dict.fromkeys(following[mine])]
                for _ in range(position + 1):
                    self._pairs.popleft()
                return

    def prefetch(self) -> None:
        """Start decoding the media of the next batch that `expect` has found."""
        rows, self._next_rows = self._next_rows, []
        self._start(rows)

    def screen(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Set `rollout_failure` on each sample that makes no valid request, or whose media cannot be read.

        All ranks must call it.
        """
        backend = self._backend
        keys = [prompt_key(sample.as_row()) for sample in samples]
        plans: dict[str, list[Job]] = {}
        failures: dict[str, RowFailure | None] = {}
        for key, sample in dict(zip(keys, samples, strict=True)).items():
            try:
                plans[key] = plan(backend.template, sample)
            except DataError as error:
                failures[key] = RowFailure("unusable", str(error))
        if self._active:
            failures |= self._read(plans)
        readable = [sample.as_row() for key, sample in zip(keys, samples, strict=True) if key not in failures]
        backend.together(lambda: list(map(self._reach.check, readable)))
        for key, sample in zip(keys, samples, strict=True):
            if not (backend.args.use_vllm or key in failures):  # vLLM's side reports this itself, at no extra cost
                failures[key] = _unencodable(backend.template, sample)
            sample.rollout_failure = failures.get(key) or sample.rollout_failure
        return samples

    def _read(self, plans: dict[str, list[Job]]) -> dict[str, RowFailure]:
        """Read the jobs of each row, and return the failures by row. The readable rows are counted over all ranks."""
        backend = self._backend
        errors = {key: self._quarantined(jobs) for key, jobs in plans.items()}
        wanted = [(key, job) for key, jobs in plans.items() if not errors[key] for job in jobs]
        with backend.phase("decode"):
            results = reading.engine().read([job for _, job in wanted], backend.tick)
        clips: dict[str, list[tuple[str, bool, bool]]] = {}
        for (key, job), result in zip(wanted, results, strict=True):
            if isinstance(result, MediaError):
                errors[key].append((job, result))
            else:
                clips.setdefault(key, []).append((job.name, result.made_up_audio, result.damaged))
        for row in dict(backend.gather([(key, row) for key, row in clips.items() if not errors[key]])).values():
            for name, silent, damaged in row:
                self._counts.update(silent_videos=silent, damaged_media=damaged)
                if damaged:
                    logger.warning_once(f"{name} is damaged. It is read as a player plays it.", hash_id=name)
            if backend.training:
                self.quarantine.passed()
        return {key: _failure(found) for key, found in errors.items() if found}

    def take_metrics(self, server_counts: Counter[str]) -> dict[str, float]:
        """Return the media metrics since the last rollout, summed over all ranks and servers."""
        if not self._active:
            return {}
        counts = sum(self._backend.gather([reading.engine().take_counts() + server_counts]), self._counts)
        self._counts = Counter()
        return {name: counts[name.removeprefix("omni/")] for name in _METRICS}

    def is_usable(self, sample: OmniSample) -> bool:
        """Return whether a sample makes a request, and has no quarantined media. Nothing is read."""
        try:
            return not self._quarantined(plan(self._backend.template, sample))
        except DataError:  # `screen` reports it, when the row's turn comes
            return False

    def _start(self, rows: list[Any]) -> None:
        for row in {prompt_key(row): row for row in rows}.values() if self._active else ():
            with contextlib.suppress(DataError):  # `screen` reports it, when the row's turn comes
                jobs = plan(self._backend.template, OmniSample.from_row(row))
                if not self._quarantined(jobs):
                    reading.engine().start(jobs)

    def _quarantined(self, jobs: list[Job]) -> list[tuple[Job, MediaError]]:
        errors = ((job, self.quarantine.error_of(source, job.use)) for job in jobs for source in job.sources)
        return [(job, error) for job, error in errors if error]


def plan(template: "Template", sample: OmniSample) -> list[Job]:
    """Return the jobs that read a row's media, or raise DataError if the row could not be sent to vLLM.

    The doctor checks its rows with this function too.
    """
    try:
        sample.to_infer_request()
        return reading.jobs_of_row(template, sample.as_row()) if reading.reads_for(template) else []
    except OmniGRPOError:
        raise
    except Exception as error:  # ms-swift checks a row with assertions, or not at all
        raise DataError(f"ms-swift cannot make a request of it ({type(error).__name__}: {error!s:.300})") from error


def _unencodable(template: "Template", sample: OmniSample) -> RowFailure | None:
    try:
        encode(template, sample.as_row())
    except UpstreamError:
        raise
    except Exception as error:
        return RowFailure.unencodable(error)
    return None


def _failure(errors: list[tuple[Job, MediaError]]) -> RowFailure:
    identities = {s.name: s.identity() for job, error in errors for s in job.sources if s.name == error.file}
    files = tuple((e.file, identities.get(e.file, ""), job.use, e.reason) for job, e in errors)
    return RowFailure("media", "; ".join(str(error) for _, error in errors), files)
