"""What only a GPU or an NPU meets, brought about on a CPU."""

import subprocess
import sys

import pytest

from tests.support import media
from tests.support.runs import COLOCATE, FAULTY, Trainer

QWEN3 = "qwen3_omni_moe"


@pytest.mark.exhaustive
def test_an_engine_that_two_ranks_share_samples_anew_and_wakes_whole_from_a_deep_sleep(miniature, tmp_path):
    same = media.write_rows(tmp_path / "rows.jsonl", [media.row("Which?")] * 8)
    flags = COLOCATE | FAULTY | {"vllm_tensor_parallel_size": 2, "ranks": 2, "learning_rate": 0.0}
    env = {"TEST_SMALL_FAULTS": '{"sleep": [[2, 3]]}'}
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, same, env=env, **flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert len({str(rollout["tokens"]) for rollout in run.rewarded()}) == 3


@pytest.mark.exhaustive
def test_on_an_npu_the_sync_is_ms_swifts(miniature, videos, tmp_path):
    family, env = "qwen2_5_omni", {"TEST_SMALL_FAULTS": '{"npu": []}'}
    run = Trainer(tmp_path, miniature(family), family, videos, env=env, **COLOCATE | FAULTY).finish()
    run.assert_on_policy([1, 2, 3])
    assert "keeps ms-swift's own sync" in run.log and "omni/sync_bytes" not in run.steps[0]


@pytest.mark.exhaustive
def test_zero3_fuses_one_layers_experts_at_a_time(miniature):
    subprocess.run([sys.executable, "-m", "tests.support.zero_loading", miniature(QWEN3)], check=True, timeout=300)
