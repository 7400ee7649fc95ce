"""Reads media: from this process's memory, else from the machine's cache, else by a worker."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext

from safetensors import SafetensorError

from swift_omni_grpo.errors import DeadlineExceeded, MediaError
from swift_omni_grpo.media.cache import open_cache
from swift_omni_grpo.media.job import Clip, Job, from_bytes
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.media.pool import Pool, cores_per_rank
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.deadline import in_background, within
from swift_omni_grpo.utils.upstream import logger

_FAILURE_TTL = 60  # seconds: long enough that other ranks do not each wait out the same deadline
_URL_TTL = 3600  # nothing tells us when its content changes
_MOST_WORKERS = 16

Result = Clip | MediaError


class MediaEngine:
    """Reads jobs in parallel, each with a deadline, and computes each distinct result once."""

    def __init__(self, settings: Settings) -> None:
        workers = settings.decode_workers or min(cores_per_rank(), _MOST_WORKERS)
        self.pool = Pool()
        self.timeout = settings.decode_timeout
        self._cache = open_cache(settings)
        self._memo: Memo[tuple[Result, float]] = Memo(lambda entry: getattr(entry[0], "nbytes", 0))
        # Taken before a key's lock, so that whoever holds a lock is decoding, not queueing.
        self._slots = threading.Semaphore(workers)
        self._counts: Counter[str] = Counter()

    def take_counts(self) -> Counter[str]:
        """Return the numbers of `decodes` and `cache_hits` since the last call."""
        counts, self._counts = self._counts, Counter()
        return counts

    def read(self, jobs: Sequence[Job], waiting: Callable[[], None] = lambda: None) -> list[Result]:
        """Read `jobs` in parallel and return their results, calling `waiting` twice a second meanwhile.

        Every wait in here has a deadline.
        """
        futures = self.start(jobs)
        while wait(futures, 0.5).not_done:
            waiting()
        return [future.result() for future in futures]

    def start(self, jobs: Sequence[Job]) -> "list[Future[Result]]":
        """Start reading `jobs` in the background, and return their futures."""
        return [in_background(functools.partial(self._read, job), "media") for job in jobs]

    def _read(self, job: Job) -> Result:
        try:
            key = within(self.timeout, "stat", job.key)
        except DeadlineExceeded:
            return MediaError(job.name, f"its file system was silent for {self.timeout:g} s (OMNI_GRPO_DECODE_TIMEOUT)")
        result, decoded_at = self._memo.get(key, lambda: self._load(job, key))
        if _has_expired(job, result, decoded_at):
            self._memo.forget(key)
            result, _ = self._memo.get(key, lambda: self._load(job, key))
        return result

    def _load(self, job: Job, key: str) -> tuple[Result, float]:
        """Return a job's result from the machine's cache or from a worker, and the time at which it was decoded."""
        if found := self._cached(job, key):
            return found
        with self._slots, self._cache.lock(key, 2 * self.timeout) if self._cache else nullcontext():
            return self._cached(job, key) or self._decode(job, key)

    def _cached(self, job: Job, key: str) -> tuple[Result, float] | None:
        if not (entry := self._cache and self._cache.get(key)):
            return None
        try:
            result, decoded_at = from_bytes(entry[0]), entry[1]
        except (SafetensorError, KeyError, ValueError) as error:
            logger.warning(f"The cached copy of {job.name} is damaged ({error}); decoding it again.")
            return None
        if _has_expired(job, result, decoded_at):
            return None
        self._counts["cache_hits"] += 1
        return result, decoded_at

    def _decode(self, job: Job, key: str) -> tuple[Result, float]:
        data = self.pool.run(job, self.timeout)
        self._counts["decodes"] += 1
        result = from_bytes(data)
        if isinstance(result, Clip) and job.key() != key:
            return MediaError(job.name, "it changed while it was being read"), 0  # so that it is read again
        if self._cache:
            self._cache.put(key, data)
        return result, time.time()


def _has_expired(job: Job, result: Result, decoded_at: float) -> bool:
    if isinstance(result, MediaError):
        return time.time() > decoded_at + _FAILURE_TTL
    return time.time() > decoded_at + _URL_TTL and any(source.is_url for source in job.sources)
