"""The doctor on recipes: the four founding reports, valid recipes, and everyday mistakes."""

import json
import re
import shutil
import socket
from unittest import mock

import pytest
from packaging.version import Version
from safetensors.torch import load_file, save_file

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from tests.support import media, sources
from tests.support.doctor import diagnose, pretend_installed, summary, write_recipe
from tests.support.runs import COLOCATE, PLUGIN, ROOT

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
ON_GPUS = {"use_cpu": ...}
MEGATRON = dict.fromkeys(
    ["per_device_train_batch_size", "learning_rate", "lr_scheduler_type", "max_steps", "gradient_checkpointing"], ...
) | {"use_cpu": ..., "report_to": ..., "global_batch_size": 8, "micro_batch_size": 1}


@pytest.fixture
def check(miniature, videos, tmp_path):
    def run(family=QWEN3, model=None, dataset=videos, **changes):
        return diagnose(write_recipe(tmp_path, model or miniature(family), family, dataset, **changes))

    return run


@pytest.fixture
def gpus(monkeypatch):
    """gpus(n) pretends that torch sees that many, with a driver that fits it."""

    def pretend(number, driver="13.0"):
        monkeypatch.setattr("swift_omni_grpo.tools.doctor.machine.get_device_count", lambda: number)
        monkeypatch.setattr("torch.version.cuda", "13.0")
        monkeypatch.setattr("swift_omni_grpo.tools.doctor.environment.driver_cuda", lambda: Version(driver))
        monkeypatch.setattr("swift_omni_grpo.tools.doctor.environment.toolkit_cuda", lambda: None)
        return {"CUDA_VISIBLE_DEVICES": ...}

    return pretend


def own_server(devices="cpu"):
    return recipes.attached(free_port(), free_port()) | recipes.VLLM | {"env": {"OMNI_GRPO_SERVER_DEVICES": devices}}


def edited(model, folder, config=None, rename=None):
    folder = shutil.copytree(model, folder / "model")
    if config:
        stored = json.loads((folder / "config.json").read_text())
        config(stored.get("thinker_config"))
        (folder / "config.json").write_text(json.dumps(stored))
    if rename:
        weights = {rename(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors")
    return folder


def test_valid_recipes_pass_without_a_word_and_leave_nothing_behind(check, family, tmp_path):
    for changes in ({}, COLOCATE, own_server(), {"tuner_type": "lora", "deepspeed": "zero3"}):
        assert check(family, **changes).findings == []
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yaml"]


def test_a_valid_server_recipe(miniature, tmp_path):
    recipe = recipes.server(miniature(QWEN3), QWEN3, free_port())
    assert diagnose(recipes.write(tmp_path / "rollout.yaml", recipe)).findings == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_lacks_only_what_this_machine_lacks(path, monkeypatch, tmp_path):
    """No hub and no server is asked: the examples name real ones."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("swift.model.model_meta.safe_snapshot_download", mock.Mock(side_effect=OSError("no hub")))
    monkeypatch.setattr("swift_omni_grpo.tools.doctor.servers.Connection.status", mock.Mock(side_effect=LookupError))
    monkeypatch.setattr("swift_omni_grpo.tools.doctor.servers._check_free", lambda *_: ())
    found = diagnose(path)
    assert {f.code for f in found.findings} <= {"skipped", "no-gpu", "dataset", "missing-package", "server"}, found
    assert "could not be fetched: no hub. The checks of its heads" in found.render()


def test_what_keeps_a_group_from_sharing_its_prompt_is_named_with_its_cost(check):
    for engine in (COLOCATE, own_server()):
        found = check(num_generations=8, vllm_enable_prefix_caching=False, **engine)
        assert summary(found) == ["warning prefix-cache"] and "prefills each prompt 8 times" in found.render()
    found = check(num_generations=8, per_device_train_batch_size=1, env={"NPROC_PER_NODE": 8})
    assert summary(found) == ["warning layout"] and "On 1 of the 8 ranks" in " ".join(found.render().split())


def test_the_optimizations_are_listed_for_all_ranks(check):
    listed = check(generation_batch_size=16, env={"NPROC_PER_NODE": 2}).optimizations
    assert "on   no old-policy pass" in listed


def test_an_engine_that_cannot_take_the_weights_is_refused(check):
    server = own_server()
    server["env"]["OMNI_GRPO_SERVER_FLAGS"] = "--vllm_quantization fp8"
    for engine in (server, COLOCATE | {"vllm_engine_kwargs": {"quantization": "fp8"}}):
        assert summary(check(**engine)) == ["error quantization"]
    reshaping = {"vllm_engine_kwargs": {"moe_backend": "flashinfer_trtllm"}}
    assert summary(check(**COLOCATE | reshaping)) == ["error moe-backend"]


def test_the_memory_estimate_follows_the_recipe(check, gpus, miniature, tmp_path):
    """At Qwen3-Omni's own sizes, of which there is only a config."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768}
    model = edited(
        miniature(QWEN3), tmp_path, lambda config: config["text_config"].update(sizes, num_local_experts=128)
    )
    big = {"model": model, "torch_dtype": "bfloat16", "use_cpu": False, "env": gpus(8) | {"NPROC_PER_NODE": 8}}
    assert "weights 58.1, gradients 58.1, optimizer 116.2" in check(**big).memory
    found = check(**big, deepspeed="zero3")
    assert "weights 7.3, gradients 7.3, optimizer 43.6" in found.memory and "unchecked on a GPU" in found.render()
    assert re.search(r"host memory a rank: .*optimizer 43.6", check(**big, deepspeed="zero3_offload").memory)
    assert "weights 7.4, gradients 14.8" in check(**big | MEGATRON | COLOCATE, expert_model_parallel_size=8).memory


def test_a_source_that_needs_converting_is_told_so(check, tmp_path):
    found = check(dataset=sources.parquet(tmp_path)[0])
    assert summary(found) == ["error dataset"] and f"Run `omni-grpo convert {tmp_path}/speech.parquet" in found.render()


def test_what_routing_replay_needs(check):
    env = {"OMNI_GRPO_ROUTING_REPLAY": "true"}
    assert check(env=env, **COLOCATE).findings == []
    for family, changes, cause in (
        (QWEN3, {}, "use_vllm: false"),
        ("qwen2_5_omni", COLOCATE, "without experts"),
        (QWEN3, COLOCATE | MEGATRON, "router_replay_mode: R3"),
    ):
        assert cause in check(family, env=env | {"NPROC_PER_NODE": 1}, **changes).render()


def test_a_checkpoint_without_thinking_is_not_asked_for_it(check, miniature, tmp_path):
    model = shutil.copytree(miniature(QWEN3), tmp_path / "Qwen3-Omni-30B-A3B-Instruct")
    assert summary(check(model=model, system="Reason in <think> tags.")) == ["warning thinking"]
    formatted = {"model": model, "reward_funcs": ["omni_format"]}
    assert summary(check(**formatted)) == ["warning thinking"]
    assert summary(check(**formatted, env={"OMNI_GRPO_FORMAT_TAGS": "answer"})) == []


def test_the_server_that_stopped_at_56_of_64_requests(check, miniature, tmp_path, monkeypatch):
    """ms-swift #6882, once on ms-swift 4. Its hang had two suspects: a decoder, and a clip that is never admitted."""
    from swift_omni_grpo.media.reading import engine

    monkeypatch.setattr(engine(), "timeout", 3)
    never = media.bad_videos(tmp_path)[-1]
    clips = [never, media.clip(tmp_path / "long.mp4", 70, fps=1), media.clip(tmp_path / "short.mp4")]
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("<video>?", videos=[clip]) for clip in clips])
    server = own_server() | {"vllm_tensor_parallel_size": 8, "vllm_limit_mm_per_prompt": {"image": 0}}
    server["vllm_engine_kwargs"] = {"max_num_batched_tokens": 256, "mm_processor_kwargs": {"max_pixels": 4096}}
    server["env"] |= {"NNODES": 2, "NPROC_PER_NODE": 8}
    found = check(
        dataset=rows, tuner_type=..., train_type="lora", deepspeed="zero3_offload", per_device_train_batch_size=1,
        gradient_accumulation_steps=4, num_generations=8, beta=0.001, repetition_penalty=1.1, **server,
    )  # fmt: skip
    assert summary(found) == [
        "error encoder-budget", "error media", "error old-spelling", "error tensor-parallel", "error too-few-rows",
    ], found  # fmt: skip
    assert f"line 1: {never}: it was not read within 3 s" in found.render()
    assert re.search(r"encoder cache of .* in 1 of 3 rows:\n.*line 2: [\d,]+ embeddings", found.render())


def test_the_profiling_crash_under_megatron(check, tmp_path, monkeypatch, gpus):
    """ms-swift #8035."""
    pretend_installed(monkeypatch, tmp_path, "vllm", "0.11.0")
    changes = MEGATRON | COLOCATE | {"model_type": "qwen3_omni", "tuner_type": ..., "train_type": "full"}
    changes |= {"vllm_tensor_parallel_size": 8, "importance_sampling_level": "sequence", "global_batch_size": 16}
    found = check(env=gpus(8) | {"NPROC_PER_NODE": 8}, **changes)
    text = found.render()
    assert "vLLM 0.11.0 has no native class for Qwen3-Omni" in text and "_get_num_multimodal_tokens" in text
    assert "Write model_type: qwen3_omni_moe" in text and "Write tuner_type" in text
    assert "num_rollout_prompt (4)" in text and "cannot split the model's 2 attention heads" in text
    assert not {"unknown-key", "refused", "check-failed"} & {finding.code for finding in found.findings}, found


@pytest.mark.parametrize(
    "ranks, changes, problem",
    [
        (2, {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "sequence_parallel": True}, None),
        (2, {"pipeline_model_parallel_size": 2}, None),
        (2, {"tensor_model_parallel_size": 2}, "only with sequence parallelism"),
        (3, {"expert_model_parallel_size": 3, "global_batch_size": 12}, "cannot split 4 experts"),
        (2, {"expert_model_parallel_size": 4}, "takes 4 processes a replica, and there are 2"),
        (2, {"expert_model_parallel_size": 2, "pipeline_model_parallel_size": 2}, "takes 4 processes a replica"),
        (2, {"expert_tensor_parallel_size": 2, "tuner_type": "lora"}, "LoRA cannot adapt experts"),
        (4, {"pipeline_model_parallel_size": 4}, "cannot split the model's 2 layers"),
        (2, {"pipeline_model_parallel_size": 2, "decoder_first_pipeline_num_layers": 2}, "0 are left for 1 stage"),
        (2, {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}, "no virtual pipeline"),
        (2, {"pipeline_model_parallel_size": 2, "advantage_estimator": "rloo", "beta": 0.1}, "With kl_in_reward"),
        (2, {"pipeline_model_parallel_size": 2, "num_generations": 3, "global_batch_size": 3}, "over 2 ranks"),
        (1, {"micro_batch_size": 2, "split_dataset_ratio": 0.25, "num_generations_eval": 8}, "An evaluation does not"),
        (1, {"mcore_model": "nowhere"}, "mcore_model nowhere is no folder"),
    ],
)
def test_megatrons_divisibility_rules(ranks, changes, problem, check):
    found = check(env={"NPROC_PER_NODE": ranks}, **MEGATRON | COLOCATE | changes)
    errors = [finding.message for finding in found.findings if finding.level == "error"]
    assert [problem in message for message in errors] == ([True] if problem else []), found


def test_the_gradient_that_exploded_on_a_forced_stack(check, tmp_path, monkeypatch, gpus):
    """OpenClaw-RL: transformers forced over the engine's pin, an older CUDA, and a checkpoint in need of converting."""
    from tests.support.qwen3_5 import build_qwen3_5

    build_qwen3_5(tmp_path / "original")
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("Which?")] * 2)
    assert check("qwen3_5", tmp_path / "original", rows, template="qwen3_5").findings == []

    model = edited(tmp_path / "original", tmp_path, rename=lambda name: name.replace("language_model", "decoder"))
    pretend_installed(monkeypatch, tmp_path, "sglang", "0.5.9", ["transformers==4.57.1"])
    found = check("qwen3_5", model, rows, env=gpus(1, driver="12.4"), template="qwen3_5", **ON_GPUS)
    assert summary(found) == ["error checkpoint", "error cuda-mismatch", "warning conflicting-requirement"], found
    assert "such as model.decoder." in found.render() and "fill the gaps at random" in found.render()


def test_ppo_on_a_sample_data_set(check, gpus):
    """LLM-Dojo."""
    changes = {"rlhf_type": "ppo", "reward_funcs": ..., "deepspeed": "zero3", "gradient_accumulation_steps": 4}
    found = check(env=gpus(4) | {"NPROC_PER_NODE": 2}, per_device_train_batch_size=2, **changes | ON_GPUS)
    assert summary(found) == ["error process-count", "error too-few-rows"], found
    assert "8 rows, fewer than one batch of 16" in found.render()
    assert "2 processes a node (NPROC_PER_NODE) and 4 GPUs. With deepspeed" in found.render()


def test_every_mistake_is_listed_at_once(check, tmp_path):
    (tmp_path / "broken.py").write_text("import os\nos.nothing\n")
    mistakes = {
        "num_generation": (4, "has no key num_generation.\n    -> Did you mean num_generations?"),
        "help": (True, "has no key help"),
        "learning_rate": ("fast", "learning_rate: invalid float value: 'fast'"),
        "save_strategy": (False, "put it in quotes"),
        "system": (None, "reads as the word 'None'"),
        "seed": ([1, 2], "seed takes one value"),
        "template": ("qwen3_omny", "Did you mean qwen3_omni?"),
        "reward_funcs": (["omni_choise", "format accuracy"], "Did you mean omni_choice?"),
        "reward_weights": ([1], "1 number for 2 rewards"),
        "external_plugins": ([PLUGIN, str(tmp_path / "broken.py"), "gone.py"], "broken.py, line 2, raised"),
        "num_generations": (3, "(8) must be evenly divisible by num_generations (3)"),
        "use_vllm": (True, "vllm_mode is required"),
        "padding_free": (True, "requires a flash attention"),
        "env": ({"OMNI_GRPO_WATCHDOGG": 1, "OMNI_GRPO_STALL_TIMEOUT": "soon"}, "Did you mean OMNI_GRPO_WATCHDOG?"),
    }
    text = check(**{key: value for key, (value, _) in mistakes.items()}).render()
    expected = [words for _, words in mistakes.values()] + ["[format, accuracy]", "gone.py does not", "='soon'"]
    assert [words for words in expected if words not in text] == [], text
    assert text.endswith("17 errors."), text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "no/such/folder"}, "The model no/such/folder does not exist"),
        ({"dataset": "nothing.jsonl"}, "The data set nothing.jsonl does not exist"),
        ({"per_device_train_batch_size": 0}, "must be 1 or more"),
        ({"env": {"NPROC_PER_NODE": "two"}}, "NPROC_PER_NODE is 'two'"),
        ({"env": {"SAMPLING_RATE": "16k"}}, "'16k'"),
        ({"reward_funcs": ...}, "GRPO has no reward"),
        ({"use_vllm": True, "vllm_mode": "server"}, "Add vllm_server_host"),
        (COLOCATE | {"vllm_tensor_parallel_size": 2}, "does not divide the trainer's 1 process"),
        (COLOCATE | {"vllm_engine_kwargs": {"model_impl": "transformers"}}, "Remove model_impl"),
    ],
)
def test_a_mistake_gives_one_error(check, changes, words):
    found = check(**changes)
    assert len(found.findings) == 1 and not found.ok and words in found.render(), found


def test_lora_that_vllm_cannot_serve(check):
    from vllm.model_executor.models import supports_lora

    from swift_omni_grpo.models import spec_named
    from swift_omni_grpo.utils.upstream import resolve

    lora = {"tuner_type": "lora", "vllm_enable_lora": True}
    for name in (QWEN2_5, QWEN3):
        served = resolve(f"{spec_named(name).vllm}ThinkerForConditionalGeneration")
        assert check(name, **COLOCATE | lora).ok == supports_lora(served)
    assert "a LoRA rank of 24" in check(QWEN2_5, lora_rank=24, **COLOCATE | lora).render()
    found = check(QWEN2_5, lora_rank=32, vllm_max_lora_rank=16, use_dora=True, freeze_vit=False, **own_server() | lora)
    assert summary(found) == ["error lora", "error lora", "warning lora"], found


def test_the_recipes_own_server_needs_its_ports_and_its_gpus(check, gpus):
    def beside(devices, ranks, **changes):
        server = own_server(devices)
        server["env"] |= gpus(4) | {"NPROC_PER_NODE": ranks}
        return check(**server | ON_GPUS | changes)

    assert beside("0,1", 2, vllm_tensor_parallel_size=2).findings == []
    assert "the server, on 0,1, leaves it 2" in beside("0,1", 4, vllm_tensor_parallel_size=2).render()
    assert "gives the server 2 GPUs" in beside("0,1", 2).render()
    assert "names GPU 7, and this machine has 4" in beside("7", 2).render()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for key in ("vllm_server_port", "vllm_server_group_port"):
            found = check(**own_server() | {key: taken.getsockname()[1]}).render()
            assert "(Address already in use)" in found and f"choose another {key}." in found


def test_megatron_takes_async_generate_with_a_server_only(check):
    assert check(**MEGATRON | own_server(), async_generate=True).ok
    assert "async_generate needs vllm_mode: server" in check(**MEGATRON | COLOCATE, async_generate=True).render()


def test_megatrons_own_server_takes_gpus_on_the_last_node_only(check, gpus):
    for node, is_short in ((0, False), (1, True)):
        server = own_server("3")
        server["env"] |= gpus(4) | {"NNODES": 2, "NODE_RANK": node, "NPROC_PER_NODE": 4}
        assert ("the server, on 3, leaves it 3" in check(**MEGATRON | server).render()) == is_short


def test_a_server_that_is_not_up_is_a_note(check):
    found = check(**recipes.attached(free_port(), free_port()))
    assert summary(found) == ["note skipped"] and "is not up" in found.render()


def test_damaged_checkpoints(check, miniature, tmp_path):
    model = edited(miniature(QWEN3), tmp_path, lambda thinker: thinker["text_config"].update(head_dim=32))
    assert "has the shape [64], and config.json gives [32]" in check(model=model).render()
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "model.safetensors is missing or damaged" in check(model=model).render()
    weights.unlink()
    assert "holds no weights" in check(model=model).render()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-2.safetensors"}}')
    assert "part-2.safetensors is missing" in check(model=model).render()
