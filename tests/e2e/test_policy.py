"""The rollout is the policy, for every kind of input and every way to run, through the real commands."""

import json

import pytest
import requests
import torch
from safetensors.torch import load_file

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.miniature import END
from tests.support import media
from tests.support.runs import COLOCATE, GAP, LORA, ONE_PASS_OVER_ALL_KINDS, PLUGIN, Process, Trainer, read_lines, slow
from tests.support.warm import warm_command

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
ON_QWEN3, ON_QWEN2_5 = pytest.mark.xdist_group("qwen3"), pytest.mark.xdist_group("qwen2_5")
SILENT = {"USE_AUDIO_IN_VIDEO": "false"}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
MARKERS = {
    QWEN3: ("<|image_pad|>", "<|audio_pad|>", "<|video_pad|>", "<|vision_start|>", "<|audio_start|>"),
    QWEN2_5: ("<|IMAGE|>", "<|AUDIO|>", "<|VIDEO|>", "<|vision_bos|>", "<|audio_bos|>"),
}
FIRST_MEDIA_TOKEN = 259


def first_token_logprob(server):
    """Through ms-swift's own route, which a teacher client uses."""
    body = {
        "infer_requests": [{"messages": [{"role": "user", "content": "Which?"}]}],
        "request_config": {"max_tokens": 1, "logprobs": True, "temperature": 1.0, "seed": 0},
    }
    (output,) = requests.post(f"{server.url}/infer/", json=body, timeout=60).json()
    return output["response"]["choices"][0]["logprobs"]["content"][0]["logprob"]


@pytest.mark.parametrize(
    ("server_name", "tuner"),
    [
        pytest.param("qwen3_server", "full", marks=ON_QWEN3),
        pytest.param("qwen3_server", "lora", marks=[ON_QWEN3, pytest.mark.exhaustive]),
        pytest.param("qwen2_5_server", "full", marks=[ON_QWEN2_5, pytest.mark.exhaustive]),
        pytest.param("qwen2_5_server", "lora", marks=ON_QWEN2_5),
    ],
)
def test_server_mode_and_a_resume(request, server_name, tuner, all_kinds, tmp_path):
    server = request.getfixturevalue(server_name)
    flags = ONE_PASS_OVER_ALL_KINDS | {"beta": 0.01, "save_strategy": "steps", "save_steps": 2}
    flags |= LORA if tuner == "lora" else {}
    run = Trainer.on(server, tmp_path / "first", all_kinds, **flags)
    run.pause_after_rollout(1)
    with run.paused():
        untrained = first_token_logprob(server)
        assert untrained == first_token_logprob(server)
    run.finish()
    run.assert_on_policy([1, 2, 3])
    assert "swift-omni-grpo 0." in run.log and "token-counts" in run.log
    everything, *later = run.column("omni/sync_bytes")
    assert 0 < max(later) < everything / 3
    assert server.status()["engines"][0]["weight_version"].endswith("-step-2")
    assert abs(first_token_logprob(server) - untrained) > 1e-4, "the server's weights did not change"

    checkpoint = run.output / "checkpoint-2"
    if (tuner, server.family) == ("full", QWEN3):
        before, after = (load_file(folder / "model.safetensors") for folder in (server.model, checkpoint))
        experts = [name for name in before if ".experts." in name]
        assert experts and not any(torch.equal(before[name], after[name]) for name in experts)
    if (tuner, server.family) in (("full", QWEN2_5), ("lora", QWEN3)):
        return  # one resume for each family and each tuner is enough
    flags |= {"resume_from_checkpoint": str(checkpoint), "max_steps": 4}
    Trainer.on(server, tmp_path / "resumed", all_kinds, **flags).finish().assert_on_policy([3, 4])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (QWEN3, {"freeze_vit": False, "freeze_aligner": False, "move_model_batches": 2}),
        slow(QWEN2_5, LORA | {"sleep_level": 1}),
        slow(QWEN3, LORA | EXPERTS | {"env": SILENT}),
    ],
    ids=["qwen3-full-with-towers", "qwen2_5-lora", "qwen3-lora-on-experts-silent"],
)
def test_colocate_mode_with_a_model_that_favours_placeholders(family, flags, miniature, all_kinds, tmp_path):
    model = miniature(family, favoured=(*"AB", END, *MARKERS[family]))
    run = Trainer(tmp_path, model, family, all_kinds, **COLOCATE | ONE_PASS_OVER_ALL_KINDS | flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert (
        max(token for rollout in run.rewarded() for tokens in rollout["tokens"] for token in tokens) < FIRST_MEDIA_TOKEN
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_penalties_and_cuts_raise_no_drift_alarm(dtype, limit, miniature, all_kinds, videos, tmp_path):
    sampler = {"repetition_penalty": 1.3, "top_k": 4, "top_p": 0.9, "temperature": 0.7, "torch_dtype": dtype}
    flags = COLOCATE | ONE_PASS_OVER_ALL_KINDS | sampler | {"log_entropy": True}
    rows = all_kinds
    if dtype == "bfloat16":  # slow on a CPU
        rows, flags = videos, flags | {"gradient_accumulation_steps": 1}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, rows, env=SILENT, **flags).finish()
    assert max(run.column(GAP)) > 0.1, "the plain gap should be one that would raise the alarm"
    assert max(run.column("omni/logprob_gap")) < limit and not run.events("drift")
    assert min(run.column("entropy/mean")) > 0


@pytest.mark.parametrize(("family", "flags"), [(QWEN3, LORA), slow(QWEN2_5, {})], ids=["qwen3-lora", "qwen2_5-full"])
def test_without_vllm_and_then_swift_infer(family, flags, miniature, videos, tmp_path):
    model = miniature(family, favoured=(*"AB", END, *MARKERS[family]))
    flags = flags | {"save_strategy": "steps", "max_steps": 2, "reward_funcs": ["spread", "omni_choice"]}
    run = Trainer(tmp_path / "train", model, family, videos, env={"FPS": 4}, **flags).finish()
    assert len(run.column("rewards/omni_choice/mean")) == 2 and min(run.column("grad_norm")) > 0
    assert (
        max(token for rollout in run.rewarded() for tokens in rollout["tokens"] for token in tokens) < FIRST_MEDIA_TOKEN
    )

    checkpoint = run.output / "checkpoint-2"
    assert json.loads((checkpoint / "omni_grpo_media.json").read_text())["settings"]["FPS"] == 4
    recipe = {
        "ENV": recipes.LOCAL,  # and no word on media
        "adapters" if flags.get("tuner_type") else "model": str(checkpoint),
        "external_plugins": [PLUGIN],
        "val_dataset": [f"{videos}#1"],
        "max_new_tokens": 1,
        "device_map": "cpu",
        "result_path": str(tmp_path / "answers.jsonl"),
    }
    with Process(tmp_path / "infer", "infer", warm_command("infer"), recipe, None) as infer:
        assert infer.child.process.wait(300) == 0, infer.log[-4000:]
    assert "Setting use_audio_in_video: True" in infer.log and "Setting fps: 4.0" in infer.log
    assert len(read_lines(tmp_path / "answers.jsonl")) == 1


@pytest.mark.exhaustive
def test_a_text_model_of_another_family_keeps_the_guards(miniature, tmp_path):
    """With tied embeddings, and with dynamic sampling, which rolls out again within a step."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature(QWEN2_5))
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer), num_key_value_heads=2, tie_word_embeddings=True, **shape
    )
    for part in (tokenizer, transformers.Qwen2ForCausalLM(config)):
        part.save_pretrained(tmp_path / "model")
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("Which? " * count) for count in range(1, 9)])
    flags = COLOCATE | {"vllm_engine_kwargs": None, "template": "qwen2_5", "dynamic_sample": True}
    Trainer(tmp_path, tmp_path / "model", "qwen2", rows, **flags).finish().assert_on_policy([1, 2, 3])
