"""One server for each family, shared by the tests. Each is an xdist group, so that a server has one user at a time."""

import pytest

from swift_omni_grpo.tools.demo import recipes
from tests.support import media
from tests.support.runs import PROCESSES_AS_ON_A_GPU, Server, child_environment
from tests.support.warm import warm_process


@pytest.fixture(scope="session", autouse=True)
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    env = child_environment() | {name: str(value) for name, value in recipes.LOCAL.items()}
    with warm_process(folder / "socket", env, folder / "log"):
        yield


@pytest.fixture(scope="session")
def qwen3_server(miniature, tmp_path_factory):
    family = "qwen3_omni_moe"
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, miniature(family), family, supervised=True, env=PROCESSES_AS_ON_A_GPU) as server:
        yield server


@pytest.fixture(scope="session")
def qwen2_5_server(miniature, tmp_path_factory):
    """Small batches, so that prompts are cut into chunks at every kind of place."""
    family = "qwen2_5_omni"
    flags = {"vllm_limit_mm_per_prompt": {"image": 2}, "vllm_max_num_seqs": 8}
    engine = {"long_prefill_token_threshold": 48}
    with Server(tmp_path_factory.mktemp("server"), miniature(family), family, engine=engine, **flags) as server:
        yield server


@pytest.fixture(scope="session")
def two_turns(tmp_path_factory):
    """Rows for the scheduler in plugins/turns.py."""
    folder = tmp_path_factory.mktemp("turns")
    sounds = [media.wave(folder / f"{seed}.wav", 1.2, seed=seed) for seed in range(6)]
    heard = [
        media.row("<audio>Which?", audios=[a]) | {"second": b} for a, b in zip(sounds[:3], sounds[3:], strict=True)
    ]
    return media.write_rows(folder / "rows.jsonl", [*heard, media.row("Which?") | {"second": ""}])
