"""Families other than Qwen's own shape: vLLM samples from the policy, and the optimizations keep stock's gradients."""

import itertools

import pytest

from tests.e2e.test_same_mathematics import RANKS, TOWERS, both_ways
from tests.support import media
from tests.support.families import BUILDERS, rows_for
from tests.support.runs import COLOCATE, LORA, Server, Trainer, slow

ENGINE = COLOCATE | {"vllm_engine_kwargs": None}
# Each step takes all six rows, in groups of 4.
BATCHES = {size: {"per_device_train_batch_size": size, "gradient_accumulation_steps": 24 // size} for size in (1, 8)}
ALWAYS = {("smolvlm", 1), ("qwen2_audio", 8), ("gemma3_vision", 8), ("llava1_5_hf", 1)}


@pytest.fixture
def rows(family, tmp_path):
    return media.write_rows(tmp_path / "rows.jsonl", rows_for(family, tmp_path))


@pytest.mark.parametrize(
    ("family", "size"), [case if case in ALWAYS else slow(*case) for case in itertools.product(BUILDERS, BATCHES)]
)
def test_log_probs_are_vllms_and_gradients_are_stocks(family, size, miniature, rows, tmp_path):
    flags = ENGINE | BATCHES[size] | (LORA if size == 1 else {}) | {"num_generations": 4, "min_lengths": 1}
    flags |= {"template": family} if family == "qwen2_vl" else {}
    limits = 1e-5, 1e-4  # stock's own sums over Gemma's 256,000 tokens round the entropies by 2e-5
    run, found = both_ways(tmp_path, miniature(family), family, rows, limits=limits, **flags)
    print(family, size, run.column("omni/logprob_gap_max"), found["logps"], max(found["gradients"].values()))
    assert max(run.column("omni/logprob_gap_max")) <= 1e-4 and run.column("omni/unchecked_turns") == [0, 0]
    stock, ours = found["tokens"]
    assert ours < 0.6 * stock and found["skipped_old_pass"] == [False, True]
    assert run.steps[1]["omni/tower_clips"] == 4, "five rows have media, and two of them the same"
    assert run.steps[0]["omni/decodes"] == 4 and "vLLM's own processor" not in run.log
    causes = run.events("optimizations")[-1]["ruled_out_by"]
    assert [name for name, cause in causes.items() if cause] == ["no pass for zero-variance groups"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "ranks", "tuner"),
    [("smolvlm", "zero3", LORA), ("llava1_5_hf", "ddp", TOWERS), ("qwen2_audio", "zero3", TOWERS)],
)
def test_ranks_stay_in_step_whatever_their_media(family, ranks, tuner, miniature, tmp_path):
    """Stock's own pass would hang on a rank without media, so every row has some. The kept prompts still differ."""
    rows = [row for row in rows_for(family, tmp_path) if len(row) > len(media.row(""))]
    rows = media.write_rows(tmp_path / "rows.jsonl", [*rows, rows[2]])
    flags = BATCHES[1] | RANKS[ranks] | tuner | {"gradient_accumulation_steps": 12, "num_generations": 4}
    _, found = both_ways(tmp_path, miniature(family), family, rows, min_lengths=1, **flags)
    assert found["tokens"][1] < 0.7 * found["tokens"][0]
    assert any("tower" in name for name in found["gradients"]) == (tuner is TOWERS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", list(BUILDERS)[:4])
def test_a_server_follows_the_weights(family, miniature, rows, tmp_path):
    with Server(tmp_path / "server", miniature(family), family, vllm_engine_kwargs={}) as server:
        Trainer.on(server, tmp_path, rows, **BATCHES[8] | TOWERS).finish().assert_on_policy([1, 2, 3])
