"""Families other than Qwen's own shape: vLLM samples from the policy, and the optimizations keep stock's gradients."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from swift_omni_grpo.utils import versions
from tests.e2e.test_same_mathematics import RANKS, TOWERS, both_ways
from tests.support import media
from tests.support.families import rows_for
from tests.support.runs import COLOCATE, LORA, PLUGIN, PROBES, ROOT, Server, Trainer, slow

ENGINE = COLOCATE | {"vllm_engine_kwargs": None}
# Each step takes all six rows, in groups of 4.
BATCHES = {
    size: {"num_generations": 4, "per_device_train_batch_size": size, "gradient_accumulation_steps": 24 // size}
    for size in (1, 8)
}


@pytest.fixture
def rows(family, tmp_path):
    return media.write_rows(tmp_path / "rows.jsonl", rows_for(family, tmp_path))


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("smolvlm", 1),
        slow("llava1_5_hf", 1),
        slow("gemma3_vision", 8),
        slow("smolvlm", 8),
        slow("gemma3_vision", 1),
        slow("qwen2_audio", 8),
        slow("qwen2_vl", 1),
    ],
)
def test_log_probs_are_vllms_and_gradients_are_stocks(family, size, miniature, rows, tmp_path):
    flags = ENGINE | BATCHES[size] | (LORA if size == 1 else {}) | {"min_lengths": 1}
    flags |= {"template": family} if family == "qwen2_vl" else {}
    limits = 1e-5, 1e-4  # the second is for entropies, which stock sums over up to 256,000 tokens
    run, found = both_ways(tmp_path, miniature(family), family, rows, limits=limits, **flags)
    print(family, size, run.column("omni/logprob_gap_max"), found["logps"], max(found["gradients"].values()))
    assert max(run.column("omni/logprob_gap_max")) <= 1e-4 and run.column("omni/unchecked_turns") == [0, 0]
    stock, ours = found["tokens"]
    assert ours < 0.6 * stock and found["skipped_old_pass"] == [False, True]
    assert run.steps[1]["omni/tower_clips"] == 4, "five rows have media, and two of them the same"
    assert run.steps[0]["omni/decodes"] == 4 and "vLLM's own processor" not in run.log
    assert list(causes(run)) == ["no pass for zero-variance groups"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "ranks", "tuner"),
    [("smolvlm", "zero3", LORA), ("smolvlm", "ddp", TOWERS), ("qwen2_audio", "zero3", TOWERS)],
)
def test_ranks_stay_in_step_whatever_their_media(family, ranks, tuner, miniature, tmp_path):
    """Stock's own pass would hang on a rank without media, so every row has some. The cached prefixes still differ."""
    rows = [row for row in rows_for(family, tmp_path) if len(row) > len(media.row(""))]
    rows = media.write_rows(tmp_path / "rows.jsonl", [*rows, rows[2]])
    flags = BATCHES[1] | RANKS[ranks] | tuner | {"gradient_accumulation_steps": 12}
    _, found = both_ways(tmp_path, miniature(family), family, rows, min_lengths=1, **flags)
    assert found["tokens"][1] < 0.7 * found["tokens"][0]
    assert any("vision_model" in name or "audio_tower" in name for name in found["gradients"]) == (tuner is TOWERS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen2_audio", "gemma3_vision", "llava1_5_hf"])
def test_a_colocated_engine_follows_the_weights(family, miniature, rows, tmp_path):
    flags = ENGINE | BATCHES[8] | TOWERS
    Trainer(tmp_path, miniature(family), family, rows, **flags).finish().assert_on_policy([1, 2, 3])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["smolvlm"])
def test_so_does_a_server(family, miniature, rows, tmp_path):
    with Server(tmp_path / "server", miniature(family), family, vllm_engine_kwargs={}) as server:
        Trainer.on(server, tmp_path, rows, **BATCHES[8] | TOWERS).finish().assert_on_policy([1, 2, 3])


def causes(run):
    return {name: cause for name, cause in run.events("optimizations")[-1]["ruled_out_by"].items() if cause}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3_vision"])
@pytest.mark.parametrize("spec", [ROOT / "examples" / "my_spec.py", Path(PROBES).with_name("plain_spec.py")])
def test_a_users_spec_is_used_as_far_as_the_probes_bear_it_out(family, spec, miniature, rows, tmp_path):
    flags = ENGINE | BATCHES[8] | {"max_steps": 1, "log_rollout_offpolicy_metrics": False}
    run = Trainer(tmp_path, miniature(family), family, rows, external_plugins=[PROBES, PLUGIN, str(spec)], **flags)
    (step,), is_whole = run.finish().steps, spec.stem == "my_spec"
    cause = "attention among a prompt's tokens that the spec does not describe"
    assert causes(run) == ({} if is_whole else {"shared prefix": cause})
    assert (f"off  shared prefix, because of {cause}" in run.log) != is_whole
    assert ("vLLM's own processor encodes this model's media" in run.log) != is_whole
    assert step["omni/tower_clips"] == 4 and (step["omni/token_ratio"] > 2) == is_whole
    assert not is_whole or step["omni/logprob_gap_max"] <= 1e-4


@pytest.mark.parametrize("family", ["smolvlm"])
def test_a_template_that_leaves_the_model_blind_is_refused_before_a_step(family, miniature, rows, tmp_path):
    """ms-swift takes a renamed copy of SmolVLM for Idefics3."""
    run = Trainer(tmp_path, miniature(family), "idefics3", rows).fail()
    assert "images would not reach the model" in run.log and "set model_type: smolvlm" in run.log and not run.steps


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["smolvlm"])
def test_too_few_placeholders_are_refused_though_there_are_several(family, miniature, rows, tmp_path):
    model = shutil.copytree(miniature(family), tmp_path / "model")
    config = model / "processor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_seq_len": 2}))
    run = Trainer(tmp_path, model, family, rows).fail()
    assert "would not reach the model: the text has 6 placeholders for the 12 embeddings" in run.log


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["smolvlm"])
def test_without_vllm_and_without_equal_inputs(family, miniature, rows, tmp_path):
    flags = BATCHES[8] | {"max_steps": 1, "env": {"OMNI_GRPO_EQUAL_INPUTS": False, "IMAGE_LONGEST_EDGE": 64}}
    plain = Trainer(tmp_path / "plain", miniature(family), family, rows, **flags)
    Trainer(tmp_path / "vllm", miniature(family), family, rows, **ENGINE | flags).finish().assert_on_policy([1])
    assert plain.finish().column("grad_norm")[0] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["smolvlm"])
@pytest.mark.skipif(versions.installed("vllm").startswith("0.23"), reason="its CPU build cannot verify a draft")
def test_speculative_decoding_samples_no_placeholder(family, miniature, rows, tmp_path):
    """vLLM refuses a logit bias there."""
    model = shutil.copytree(miniature(family), tmp_path / "model")
    placeholder = json.loads((model / "config.json").read_text())["image_token_id"]
    weights = load_file(model / "model.safetensors")
    weights["model.text_model.embed_tokens.weight"][placeholder, 0] = 3  # the likeliest token, by far
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    draft = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with Server(tmp_path, model, family, vllm_engine_kwargs={}, vllm_speculative_config=draft) as server:
        run = Trainer.on(server.ready(), tmp_path, rows, max_steps=1, **BATCHES[8]).finish()
    sampled = {token for tokens in run.rewarded()[0]["tokens"] for token in tokens}
    assert sampled and placeholder not in sampled
