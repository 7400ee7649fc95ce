"""One server for each family, shared by the tests. Each is an xdist group, so that a server has one user at a time."""

import contextlib

import pytest

from swift_omni_grpo.tools.demo import recipes
from tests.support import media
from tests.support.runs import PROCESSES_AS_ON_A_GPU, Server, child_environment
from tests.support.warm import warm_process

_running = {}
_servers = contextlib.ExitStack()


def pytest_runtest_teardown(item, nextitem):
    """A server holds gigabytes, so it ends with its group. Without xdist, a later test of the group starts another."""
    if nextitem is None or item.get_closest_marker("xdist_group") != nextitem.get_closest_marker("xdist_group"):
        _servers.close()
        _running.clear()


@pytest.fixture(scope="session")
def shared_server(miniature, tmp_path_factory):
    def get(family, **flags):
        # A supervisor pauses twice as long before each restart, and gives up at last.
        if family in _running and (
            _running[family].log.count("The server failed: ") > 3 or not _running[family].running
        ):
            _running.pop(family).child.stop()
        if family not in _running:
            server = Server(tmp_path_factory.mktemp("server"), miniature(family), family, **flags)
            _running[family] = _servers.enter_context(server)
        return _running[family]

    with _servers:
        yield get


@pytest.fixture(scope="session", autouse=True)
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    env = child_environment() | {name: str(value) for name, value in recipes.LOCAL.items()}
    with warm_process(folder / "socket", env, folder / "log"):
        yield


@pytest.fixture
def qwen3_server(shared_server):
    return shared_server("qwen3_omni_moe", supervised=True, env=PROCESSES_AS_ON_A_GPU | {"OMNI_GRPO_MAX_RESTARTS": 9})


@pytest.fixture
def qwen2_5_server(shared_server):
    """Small batches, so that prompts are cut into chunks at every kind of place."""
    flags = {"vllm_limit_mm_per_prompt": {"image": 2}, "vllm_max_num_seqs": 8}
    return shared_server("qwen2_5_omni", engine={"long_prefill_token_threshold": 48}, **flags)


@pytest.fixture(scope="session")
def two_turns(tmp_path_factory):
    """Rows for the scheduler in plugins/turns.py."""
    folder = tmp_path_factory.mktemp("turns")
    sounds = [media.wave(folder / f"{seed}.wav", 1.2, seed=seed) for seed in range(6)]
    heard = [
        media.row("<audio>Which?", audios=[a]) | {"second": b} for a, b in zip(sounds[:3], sounds[3:], strict=True)
    ]
    return media.write_rows(folder / "rows.jsonl", [*heard, media.row("Which?") | {"second": ""}])
