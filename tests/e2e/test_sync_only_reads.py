"""The trainer's weights and adapters are bit for bit the same after a sync."""

import pytest

from tests.support.runs import COLOCATE, FAULTY, GAP, LORA, Trainer, read_lines

EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
ZERO3 = {"ranks": 2, "deepspeed": "zero3", "move_model_batches": 2}
# DoRA divides by each row's norm, and the miniature's o_proj and down_proj have a row of zeros.
DORA = {"use_dora": True, "target_regex": r".*thinker\.model\..*\.(q|v|up)_proj"}
SERVED = {"vllm_enable_lora": True, "lora_dtype": "bfloat16"}
ONLY_Q = {"target_regex": r".*thinker\.model\..*\.q_proj", "lora_dtype": "float32"}  # vLLM wraps the other layers too
BF16 = {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen2_5_omni", BF16 | SERVED, id="served", marks=pytest.mark.exhaustive),
        pytest.param("qwen2_5_omni", SERVED | ONLY_Q, id="served in part", marks=pytest.mark.exhaustive),
        pytest.param("qwen2_5_omni", BF16 | {"vllm_enable_lora": False}, id="merged"),
        pytest.param("qwen3_omni_moe", BF16 | EXPERTS, id="experts", marks=pytest.mark.exhaustive),
        pytest.param("qwen2_5_omni", DORA, id="dora", marks=pytest.mark.exhaustive),
        pytest.param("qwen2_5_omni", ZERO3, id="zero3", marks=pytest.mark.exhaustive),
    ],
)
def test_colocate(family, flags, miniature, videos, tmp_path):
    env = {"TEST_COMPARE_SYNCS": 1, "SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE": 1}
    run = Trainer(tmp_path, miniature(family), family, videos, env=env, **COLOCATE | LORA | flags).finish()
    for rank in range(run.ranks):
        assert read_lines(tmp_path / f"altered-{rank}.jsonl") == [[]] * 3
    assert max(run.column("grad_norm")) > 0 and max(run.column(GAP)) < (0.05 if "torch_dtype" in flags else 1e-4)


@pytest.mark.exhaustive
def test_an_adapter_with_one_stale_layer_stops_the_run_before_its_rollout(miniature, videos, tmp_path):
    family, env = "qwen2_5_omni", {"TEST_SMALL_FAULTS": '{"stale adapter": [[2, 2]]}'}
    flags = COLOCATE | FAULTY | LORA | BF16 | SERVED | {"learning_rate": 1e-5}
    run = Trainer(tmp_path, miniature(family), family, videos, env=env, **flags).fail()
    assert "vLLM holds another adapter than it was sent" in run.log and run.step_numbers == [1]
