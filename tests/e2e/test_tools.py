"""`omni_tools` through real trainers and engines. Every turn is checked, and the optimizations change no gradient."""

import json
from pathlib import Path

import pytest

from tests.e2e.test_same_mathematics import both_ways
from tests.support import media
from tests.support.megatron import MegatronTrainer
from tests.support.runs import COLOCATE, PLUGIN, PROBES, Server, Trainer, read_lines, slow
from tests.unit.test_cli import invoke

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
PLUGINS = [PROBES, PLUGIN, str(Path(PROBES).with_name("scripted_calls.py"))]
TOOLS = {"external_plugins": PLUGINS, "multi_turn_scheduler": "omni_tools", "max_turns": 3}
ENV = {"OMNI_GRPO_TOOL_TOKENS": 128, "OMNI_GRPO_DRIFT_LIMIT": 1e-5, "OMNI_GRPO_DRIFT_PATIENCE": 0}
ROOM = {"vllm_max_model_len": 4096}
FLAGS = {"num_generations": 4, "per_device_train_batch_size": 16, "max_steps": 2, "max_completion_length": 12}
FLAGS |= {"reward_funcs": ["spread", "omni_evidence"], "env": ENV}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    video, speech = media.clip(folder / "a.mp4", 6, size=(128, 192)), media.wave(folder / "a.wav", 1.37)
    with_example = media.row("<video>Which?", videos=[media.clip(folder / "b.mp4", 2, seed=1)])
    with_example["messages"][:0] = [{"role": "user", "content": "Say A."}, {"role": "assistant", "content": "A"}]
    found = [media.row("<video>Which?", videos=[video]), media.row("<audio>Which?", audios=[speech]), with_example]
    found.append(media.row("Which?", images=[media.picture(folder / "a.png", 256, 320)]))
    return media.write_rows(folder / "rows.jsonl", [row | {"evidence": [0.5, 1.5]} for row in found])


def assert_checked(run):
    steps = len(run.steps)
    assert max(run.column("omni/logprob_gap")) <= 1e-5
    assert run.column("omni/unchecked_turns") == [0] * steps and run.column("omni/unchecked_tokens") == [0] * steps
    assert min(run.column("omni/tool_calls")) > 1 and all(0 < share < 1 for share in run.column("omni/bad_tool_calls"))
    assert {event["tool"] for event in run.events("tool_failure")} == {"crash"}


@pytest.mark.parametrize(
    ("family", "batch"), [(QWEN3, 1), slow(QWEN3, 16), slow(QWEN2_5, 1), slow(QWEN2_5, 16)], ids=str
)
def test_every_turn_is_checked_and_the_gradients_are_stocks(family, batch, miniature, rows, tmp_path):
    flags = COLOCATE | ROOM | TOOLS | FLAGS | {"external_plugins": [*PLUGINS, str(Path(PROBES).with_name("twice.py"))]}
    flags |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 16 // batch}
    run, found = both_ways(tmp_path, miniature(family, audio_window=8), family, rows, **flags)
    assert_checked(run)
    stock, ours = found["tokens"]
    assert ours < 0.6 * stock, "the first prompt is shared, whatever follows"
    assert run.steps[1]["omni/tower_clips"] <= 18, "there are no more distinct clips and spans"


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_a_server_with_the_tools_on_two_ranks_of_the_trainer(miniature, rows, tmp_path):
    flags = TOOLS | FLAGS | {"ranks": 2, "per_device_train_batch_size": 8, "max_steps": 3}
    flags |= {"dataset_shuffle": False, "train_dataloader_shuffle": False}
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, **ROOM) as server:
        assert_checked(run := Trainer.on(server, tmp_path / "trainer", rows, **flags).finish())
    groups = read_lines(run.output / "omni_grpo" / "samples.jsonl")
    turns = [turn for group in groups for one in group["completions"] for turn in one.get("turns", ())]
    assert any(result["media"] for turn in turns for result in turn["results"])
    assert "/secret/place" not in json.dumps(turns) and "/secret/place" in run.log
    assert all(group["prompt"][-1]["role"] == "user" and len(group["media"]) == 1 for group in groups)
    assert invoke("report", run.output, "--output", tmp_path / "report.html").exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert 'class="result"' in page and "The frame at 0.62 s" in page and "Tool failed" in page


@pytest.mark.exhaustive
def test_a_server_that_runs_the_tools_itself(miniature, rows, tmp_path):
    flags = FLAGS | {"vllm_server_pass_dataset": True}
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, env=ENV, **TOOLS | ROOM) as server:
        assert_checked(Trainer.on(server, tmp_path / "trainer", rows, **flags).finish())


@pytest.mark.exhaustive
def test_megatron(miniature, rows, tmp_path):
    flags = COLOCATE | ROOM | TOOLS | FLAGS
    flags["global_batch_size"], flags["train_iters"] = flags.pop("per_device_train_batch_size"), flags.pop("max_steps")
    assert_checked(MegatronTrainer(tmp_path, miniature(QWEN3), QWEN3, rows, **flags).finish())


@pytest.mark.exhaustive
def test_a_full_context_truncates_a_completion_and_an_overlong_prompt_is_replaced(miniature, rows, tmp_path):
    found = [*read_lines(rows)[:3], media.row("x" * 1200) | {"evidence": [0, 1]}]
    flags = COLOCATE | TOOLS | FLAGS | {"vllm_max_model_len": 1100, "env": ENV | {"OMNI_GRPO_TOOLS": "watch"}}
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, media.write_rows(tmp_path / "rows.jsonl", found), **flags).finish()
    assert max(run.column("omni/logprob_gap")) <= 1e-5 and min(run.column("completions/clipped_ratio")) > 0
    assert "got no turn after its tool call" in run.log
    assert [event["kind"] for event in run.events("replaced")] == ["overlong"]
