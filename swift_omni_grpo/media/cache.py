"""A disk cache of decoded clips, shared by all of one user's processes on a machine."""

import contextlib
import fcntl
import functools
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.files import replacing
from swift_omni_grpo.utils.upstream import logger

_SWEEPS = 16  # for each time that the cache's size is written
_ABANDONED = 3600  # seconds after which a lock or a draft is taken for a crash's


def open_cache(settings: Settings) -> "Cache | None":
    """Return the cache, or None if it is turned off or its folder cannot be written.

    By default it is on disk: the page cache keeps it in memory while there is room, and /dev/shm is often tiny.
    """
    folder = settings.cache_dir or Path(tempfile.gettempdir(), f"omni-grpo-cache-{os.getuid()}")
    if size := int(settings.cache_gb * 1e9):
        with _warn_on_failure(folder):
            return Cache(folder, size)
    return None


class Cache:
    """Stores entries as files in a private folder, and evicts the least recently used beyond `limit` bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        if not folder.is_symlink():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        info = folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise ConfigError(
                f"The media cache {folder} must be a real folder of yours, with mode 700. "
                "Name another folder in OMNI_GRPO_CACHE_DIR, or set OMNI_GRPO_CACHE_GB=0."
            )
        self._limit = min(limit, shutil.disk_usage(folder).total // 4)
        self._unswept = self._limit

    def get(self, key: str) -> tuple[bytes, float] | None:
        """Return an entry and the time at which it was written, or None if there is none."""
        path = self._folder / f"{key}.clip"
        with _warn_on_failure(self._folder), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            written = os.fstat(file.fileno()).st_mtime
            os.utime(file.fileno(), (time.time(), written))  # eviction goes by this; noatime mounts never set it
            return file.read(), written
        return None

    def put(self, key: str, data: bytes) -> None:
        """Store an entry atomically. A failed write, as on a full disk, only warns, and costs a repeated decode."""
        if len(data) > self._limit // 2:
            return
        with _warn_on_failure(self._folder):
            self._unswept += len(data)
            if self._unswept >= self._limit // _SWEEPS:
                self._sweep(self._limit - self._limit // _SWEEPS - len(data))
            with replacing(self._folder / f"{key}.clip") as draft:
                draft.write_bytes(data)

    @contextlib.contextmanager
    def lock(self, key: str, timeout: float) -> Iterator[None]:
        """Hold the lock on `key`, so that one process decodes it at a time.

        The wait ends after `timeout` seconds, since the holder may be frozen.
        """
        path, give_up = self._folder / f"{key}.lock", time.monotonic() + timeout
        with contextlib.ExitStack() as held:
            with _warn_on_failure(self._folder):
                self._folder.mkdir(mode=0o700, exist_ok=True)  # a cleaner of /tmp may have removed it
                lock = held.enter_context(path.open("ab"))
                while time.monotonic() < give_up:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
            yield
            with _warn_on_failure(self._folder):
                path.unlink(missing_ok=True)  # by now the result is there for latecomers to find

    def _sweep(self, size: int) -> None:
        """Evict entries until at most `size` bytes remain, and remove the files that a crash left."""
        self._unswept, clips = 0, []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # another process sweeps too
                info = entry.stat()
                if entry.name.endswith(".clip"):
                    clips.append((info.st_atime, info.st_size, entry.path))
                elif entry.name.endswith((".lock", ".draft")) and time.time() - info.st_mtime > _ABANDONED:
                    os.unlink(entry.path)
        for _, own, path in sorted(clips, reverse=True):
            size -= own
            if size < 0:
                Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def _warn_on_failure(folder: Path) -> Iterator[None]:
    """Turn an OSError, as of a full disk or of one that was remounted read-only, into one warning for each cause."""
    try:
        yield
    except OSError as error:
        _warn(folder, error.strerror)


@functools.cache
def _warn(folder: Path, cause: str) -> None:
    logger.warning(
        f"The media cache {folder} cannot be written ({cause}), so clips may be decoded more than once. "
        "Free some space, or set OMNI_GRPO_CACHE_DIR."
    )
