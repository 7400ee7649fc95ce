"""Real worker processes, and the cache that they share."""

import errno
import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import ConfigError, MediaError
from swift_omni_grpo.media.cache import Cache
from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.media.job import Clip, Source
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.media.pool import Pool
from swift_omni_grpo.utils.processes import descendants, is_alive
from tests.support import media
from tests.support.flashes import job
from tests.support.runs import ROOT, wait_for

pytestmark = pytest.mark.xdist_group("media")


@pytest.fixture(scope="module")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def process(pool, tmp_path):
    """process() gives an engine as one more process on this machine would have it."""

    def make(**settings):
        engine = MediaEngine(Settings(**{"cache_dir": tmp_path / "cache", "decode_workers": 3} | settings))
        engine.pool = pool
        return engine

    return make


@pytest.fixture
def clip(tmp_path):
    return media.clip(tmp_path / "clip.mp4")


def test_a_clip_is_decoded_once_however_many_ask_at_once(process, clip):
    engines = [process() for _ in range(3)]
    futures = [future for engine in engines for future in engine.start([job("video", clip)] * 8)]
    first, *rest = (future.result(120) for future in futures)
    assert all(
        np.array_equal(first.frames, other.frames) and np.array_equal(first.audio, other.audio) for other in rest
    )
    assert sum((engine.take_counts() for engine in engines), start=engines[0].take_counts()) == {
        "decodes": 1,
        "cache_hits": 2,
    }


def test_another_setting_or_a_changed_file_is_decoded_again(process, clip, tmp_path):
    engine, before = process(), os.stat(clip)
    first, slower = engine.read([job("video", clip), job("video", clip, request={"nframes": 2})])
    assert (len(first.frames), len(slower.frames)) == (8, 2)
    shutil.copyfile(media.clip(tmp_path / "other.mp4", seed=9), clip)
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(engine.read([job("video", clip)])[0].frames, first.frames)


def test_a_decoder_that_never_returns_is_killed_while_the_others_go_on(process, pool, clip, tmp_path):
    os.mkfifo(pipe := tmp_path / "never.mp4")
    process().read([job("audio", clip)])
    engine, other = process(decode_timeout=3), process()
    stuck, good = engine.start([job("video", pipe), job("video", clip)])
    assert isinstance(good.result(60), Clip) and not stuck.done()
    assert str(stuck.result(60)) == f"{pipe}: it was not read within 3 s (OMNI_GRPO_DECODE_TIMEOUT)"
    wait_for(lambda: not descendants(pool._parent.pid), 10, "the worker's end")
    assert other.read([job("video", pipe)])[0].timed_out and other.take_counts() == {"cache_hits": 1}


def test_a_crashed_worker_costs_its_clip_and_a_dead_parent_is_started_again(process, pool, clip, tmp_path):
    os.mkfifo(pipe := tmp_path / "never.mp4")
    engine = process()
    (stuck,) = engine.start([job("video", pipe)])
    (worker,) = wait_for(lambda: pool._parent and descendants(pool._parent.pid), 120, "a worker")
    wait_for(lambda: worker.status() == psutil.STATUS_SLEEPING, 10, "it to block")
    pool._parent.kill()
    assert "crashed" in stuck.result(60).reason
    pool._parent.wait()
    assert isinstance(engine.read([job("video", clip)])[0], Clip)


def test_workers_die_with_their_owner(tmp_path):
    os.mkfifo(pipe := tmp_path / "never.mp4")
    imports = "from swift_omni_grpo.media.pool import Pool; from tests.support.flashes import job"
    code = f"{imports}; Pool().run(job('video', '{pipe}'), 999)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as owner:
        try:
            started = wait_for(lambda: len(found := descendants(owner.pid)) == 2 and found, 120, "a worker")
        finally:
            owner.kill()
    wait_for(lambda: not any(map(is_alive, started)), 10, "their end")


def test_urls_and_inline_data(process, clip, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        sources = [clip, f"{url}/clip.mp4", Source(content=Path(clip).read_bytes()), f"{url}/gone.mp4"]
        local, fetched, inline, gone = process().read([job("video", source) for source in sources])
        server.shutdown()
    assert np.array_equal(local.frames, fetched.frames) and np.array_equal(local.audio, inline.audio)
    assert isinstance(gone, MediaError) and "404" in gone.reason


def test_a_full_disk_costs_speed_only(process, clip):
    engine = process()
    with (
        mock.patch.object(Path, "write_bytes", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        mock.patch("swift_omni_grpo.media.cache.logger") as logger,
    ):
        assert all(isinstance(result, Clip) for result in engine.read([job("video", clip), job("audio", clip)] * 4))
    assert engine.take_counts() == {"decodes": 2}
    assert "No space left" in logger.warning.call_args.args[0]


@pytest.mark.parametrize("folder", ["/proc/self", "/proc/omni-grpo/cache"], ids=["read-only", "cannot be made"])
def test_a_read_only_cache_folder_gives_a_warning_and_no_cache(process, clip, folder):
    with mock.patch("swift_omni_grpo.media.cache.logger") as logger:
        assert isinstance(process(cache_dir=Path(folder).resolve()).read([job("video", clip)])[0], Clip)
    (warning,) = logger.warning.call_args_list
    assert "cannot be written" in warning.args[0] and "OMNI_GRPO_CACHE_DIR" in warning.args[0]


def test_a_cache_that_turns_read_only_costs_speed_only(process, clip):
    first, second = process(), process()
    first.read([job("video", clip)])
    error = OSError(errno.EROFS, "Read-only file system")
    with (
        mock.patch("os.utime", side_effect=error),
        mock.patch.object(Path, "write_bytes", side_effect=error),
        mock.patch.object(Path, "unlink", side_effect=error),
    ):
        assert isinstance(second.read([job("video", clip)])[0], Clip)


def test_it_reads_without_the_calls_that_conda_lacks(process, clip, monkeypatch):
    for name in ("memfd_create", "pidfd_open", "copy_file_range"):
        monkeypatch.delattr(os, name, raising=False)
    assert isinstance(process().read([job("video", clip)])[0], Clip)


def test_a_damaged_entry_is_decoded_again(process, clip, tmp_path):
    (good,) = process().read([job("video", clip)])
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert np.array_equal(process().read([job("video", clip)])[0].frames, good.frames)


def test_the_cache_stays_within_its_bound_and_keeps_what_is_used(tmp_path):
    cache = Cache(folder := tmp_path / "cache", 100_000)
    for number in range(200):
        cache.put(str(number), bytes(3000))
        assert cache.get("0") and sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    assert cache.get("199") and not cache.get("1")


def test_the_cache_is_private(tmp_path):
    Cache(tmp_path / "mine", 1)
    assert (tmp_path / "mine").stat().st_mode & 0o777 == 0o700
    (tmp_path / "link").symlink_to("mine")
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    for name in ("link", "open"):
        with pytest.raises(ConfigError, match="OMNI_GRPO_CACHE_DIR"):
            Cache(tmp_path / name, 1)


def test_a_frozen_holder_of_a_lock_is_not_waited_for_for_ever(tmp_path):
    cache, entered = Cache(tmp_path / "cache", 1), []
    with cache.lock("key", 1), cache.lock("key", 0.05):
        entered.append(True)
    assert entered and not os.listdir(tmp_path / "cache")


def test_the_memo_is_bounded_and_forgets_errors():
    memo, computed = Memo(len, most_bytes=10), []

    def get(key):
        return memo.get(key, lambda: computed.append(key) or key)

    for key in ("aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "x" * 20, "x" * 20):
        get(key)
    assert computed == ["aaaa", "bbbb", "cccc", "bbbb", "x" * 20]
    with pytest.raises(ZeroDivisionError):
        memo.get("bad", lambda: 1 / 0)
    assert get("bad") == "bad"
