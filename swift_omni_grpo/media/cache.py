"""A disk cache of decoded clips, shared by all of one user's processes on a machine."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.files import replacing
from swift_omni_grpo.utils.upstream import logger

_SWEEPS = 16  # for each time that the cache's size is written
_ABANDONED = 3600  # seconds after which a lock or a draft is taken for a crash's


def default_folder() -> Path:
    """Return the default cache folder, which is on disk.

    The page cache keeps it in memory while there is room, and /dev/shm is often tiny in a container.
    """
    return Path(tempfile.gettempdir(), f"omni-grpo-cache-{os.getuid()}")


def open_cache(folder: Path, limit: int) -> "Cache | None":
    """Return the cache in `folder`, or warn and return None if the folder cannot be written."""
    try:
        return Cache(folder, limit)
    except OSError as error:
        _warn(folder, error)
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
        self._warned = False

    def get(self, key: str) -> tuple[bytes, float] | None:
        """Return an entry and its age in seconds, or None if there is none."""
        path = self._folder / f"{key}.clip"
        try:
            with path.open("rb") as file:
                written = os.fstat(file.fileno()).st_mtime
                os.utime(file.fileno(), (time.time(), written))  # eviction goes by this; noatime mounts never set it
                return file.read(), time.time() - written
        except FileNotFoundError:
            return None
        except OSError as error:  # as when a failing disk is remounted read-only
            self._warn(error)
            return None

    def put(self, key: str, data: bytes) -> None:
        """Store an entry atomically. A failed write, as on a full disk, only warns, and costs a repeated decode."""
        if len(data) > self._limit // 2:
            return
        try:
            self._unswept += len(data)
            if self._unswept >= self._limit // _SWEEPS:
                self._sweep(self._limit - self._limit // _SWEEPS - len(data))
            with replacing(self._folder / f"{key}.clip") as draft:
                draft.write_bytes(data)
        except OSError as error:
            self._warn(error)

    @contextlib.contextmanager
    def turn(self, key: str, patience: float) -> Iterator[None]:
        """Hold the lock on `key`, so that one process decodes it at a time.

        The wait ends after `patience` seconds, since the holder may be frozen.
        """
        path, give_up = self._folder / f"{key}.lock", time.monotonic() + patience
        with contextlib.ExitStack() as held:
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)  # a cleaner of /tmp may have removed it
                lock = held.enter_context(path.open("ab"))
                while not _locked(lock.fileno()) and time.monotonic() < give_up:
                    time.sleep(0.01)
                held.callback(self._remove, path)  # by then the result is there for latecomers to find
            except OSError as error:
                self._warn(error)
            yield

    def _remove(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)

    def _sweep(self, size: int) -> None:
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

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            _warn(self._folder, error)


def _warn(folder: Path, error: OSError) -> None:
    logger.warning(
        f"The media cache {folder} cannot be written ({error.strerror}), so clips may be decoded more than once. "
        "Free some space, or set OMNI_GRPO_CACHE_DIR."
    )


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
