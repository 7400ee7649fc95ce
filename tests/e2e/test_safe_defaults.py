"""Ordinary flags work, and the guards hold under ms-swift's defaults."""

import functools
import json
import time
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

from swift_omni_grpo.tools.demo.miniature import END
from tests.e2e.test_preemption import launched
from tests.support import media
from tests.support.decoders import build_text, build_vl
from tests.support.megatron import PP, MegatronTrainer
from tests.support.qwen3_5 import build_qwen3_5
from tests.support.runs import COLOCATE, LORA, PLUGIN, PROBES, SCHEDULER, Trainer, read_lines, slow

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
OFF_POLICY, CPU_FSDP = (str(Path(PROBES).with_name(name)) for name in ("off_policy.py", "cpu_fsdp.py"))
WATCHED = {"external_plugins": [PROBES, PLUGIN, OFF_POLICY]}
VALIDATED = {"eval_strategy": "steps", "eval_steps": 1}


def questions(path, *texts):
    return str(media.write_rows(path, [media.row(text) for text in texts]))


def asked(run, prefix):
    """The questions that begin so, for each call of the reward on any rank."""
    calls = zip(*(run.rewarded(rank) for rank in range(run.ranks)), strict=True)
    found = ([prompt[0] for rank in call for prompt in rank["prompts"]] for call in calls)
    return [texts for texts in found if texts[0].startswith(prefix)]


def test_a_stream_with_dropout_and_validation_until_a_rollout_is_far_off(miniature, tmp_path):
    (empty := tmp_path / "empty.mp4").touch()
    files = [str(empty) if n == 2 else media.clip(tmp_path / f"{n}.mp4", seed=n) for n in range(16)]
    rows = [media.row(f"<video>Clip {n}?", videos=[file]) for n, file in enumerate(files)]
    flags = COLOCATE | WATCHED | VALIDATED | {"tuner_type": "lora", "learning_rate": 3e-2, "max_steps": 5}
    flags |= {"streaming": True, "dataset_shuffle": False, "gradient_accumulation_steps": 2, "num_generations": 4}
    flags |= {"val_dataset": [questions(tmp_path / "val.jsonl", "V0", "V1", "V2")], "per_device_eval_batch_size": 8}
    flags |= {"env": {"TEST_GAPS": json.dumps({3: 0.01, 4: 0.7})}}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, media.write_rows(tmp_path / "a.jsonl", rows), **flags).fail()

    clips = [0, 1, 0, 3, 4, 5, 6, 7]  # the stream's first row stands in for the empty file's
    assert list(chain(*asked(run, "<video>"))) == [f"<video>Clip {n}?" for n in clips for _ in range(4)]
    assert [record["file"] for record in run.quarantined] == [str(empty)]
    assert asked(run, "V") == [["V0"] * 4 + ["V1"] * 4, ["V2"] * 4] * 3
    first = [call["tokens"] for call in run.rewarded() if call["prompts"][0][0].startswith("V")][:2]
    scores = [n % 2 + tokens.count(ord("A") - 33) / 10 for batch in first for n, tokens in enumerate(batch)]
    assert next(line["eval_reward"] for line in run.logged if "eval_reward" in line) == pytest.approx(sum(scores) / 12)

    assert run.column("omni/drift_limit") == [0.002] * 3 and [event["step"] for event in run.events("drift")] == [2]
    assert run.column("omni/logprob_gap")[2] == pytest.approx(0.01, abs=1e-5), "it is measured without dropout"
    assert run.step_numbers == [1, 2, 3] and "too far off-policy" in run.log
    (end,) = run.events("gave_up")
    assert end["checkpoint"] == str(run.output / "checkpoint-3") and any(run.output.glob("checkpoint-3/optimizer.pt"))


@pytest.mark.exhaustive
def test_evaluations_do_not_reset_the_alarm(miniature, tmp_path):
    rows = questions(tmp_path / "rows.jsonl", *"abcd")
    flags = COLOCATE | WATCHED | VALIDATED | {"val_dataset": [rows], "per_device_eval_batch_size": 8, "max_steps": 4}
    env = {"TEST_GAPS": json.dumps(dict.fromkeys("1234", 0.01))}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, rows, env=env, **flags).fail()
    assert run.step_numbers == [1, 2] and "It has been so for 3 rollouts" in run.log


@pytest.mark.exhaustive
def test_a_stream_on_two_ranks_resumes_at_its_row(miniature, tmp_path):
    rows = questions(tmp_path / "rows.jsonl", *(f"T{n}" for n in range(7)))
    flags = VALIDATED | {"streaming": True, "dataset_shuffle": False, "ranks": 2, "num_generations": 3}
    flags |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
    flags |= {"val_dataset": [questions(tmp_path / "val.jsonl", "V0", "V1", "V2")], "dataloader_num_workers": 2}
    flags |= {"save_strategy": "steps", "save_steps": 1, "truncation_strategy": "delete"}
    whole = Trainer(tmp_path / "whole", miniature(QWEN2_5), QWEN2_5, rows, **flags).finish()
    assert list(chain(*asked(whole, "T"))) == [f"T{n % 7}" for n in range(12) for _ in range(3)]
    assert asked(whole, "V")[:2] == [["V0"] * 3 + ["V1"] * 3, ["V2"] * 3 + ["V0"] * 3], "a row fills the last batch"
    flags |= {"resume_from_checkpoint": str(whole.output / "checkpoint-2")}
    resumed = Trainer(tmp_path / "resumed", miniature(QWEN2_5), QWEN2_5, rows, **flags).finish()
    assert asked(resumed, "T") == asked(whole, "T")[2:]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [{"ranks": 2}, PP, {"streaming": True}], ids=["dp", "pp", "streamed"])
def test_megatron_counts_each_validation_row_once(flags, miniature, tmp_path):
    (reward := tmp_path / "number.py").write_text(
        "from swift_omni_grpo import reward\n\n\n@reward\ndef number(completion, solution):\n    return int(solution)\n"
    )
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"T{n}", "0") for n in range(8)])
    held = media.write_rows(tmp_path / "val.jsonl", [media.row(f"V{n}", str(10**n)) for n in range(3)])
    flags = flags | COLOCATE | {"val_dataset": [str(held)], "eval_steps": 1, "train_iters": 2}
    flags |= {"external_plugins": [PROBES, PLUGIN, str(reward)], "reward_funcs": ["spread", "number"]}
    flags |= {"eval_iters": -1} if not flags.get("streaming") else {"eval_iters": 2}
    run = MegatronTrainer(tmp_path, miniature(QWEN3), QWEN3, rows, **flags).finish()
    means = [line["eval_rewards/number/mean"] for line in run.logged if "eval_rewards/number/mean" in line]
    assert len(means) == 2 and (flags.get("streaming") or means == pytest.approx([37, 37]))


@pytest.mark.exhaustive
def test_every_sampled_token_is_corrected_beside_a_cut_turn(miniature, two_turns, tmp_path):
    flags = COLOCATE | SCHEDULER | {"rollout_importance_sampling_mode": "token_truncate", "max_completion_length": 3}
    flags |= {"external_plugins": [*SCHEDULER["external_plugins"], OFF_POLICY], "per_device_train_batch_size": 8}
    env = {"TEST_GAPS": json.dumps({1: 0.01})}
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, two_turns, env=env, max_steps=1, **flags).finish()
    (log_ratios,) = read_lines(tmp_path / "corrections-0.jsonl")
    counts = Counter(round(value, 3) for value in log_ratios)
    assert set(counts) == {0, 0.01} and counts[0] / len(log_ratios) == pytest.approx(
        run.steps[0]["omni/unchecked_tokens"]
    )


@pytest.mark.parametrize("judge", [slow("text"), slow("omni")])
def test_a_generative_reward_model_scores(judge, miniature, videos, tmp_path):
    model = miniature(QWEN2_5, favoured=(END,)) if judge == "omni" else build_text(tmp_path / "judge")
    flags = {"reward_model": [str(model)], "reward_model_type": [QWEN2_5 if judge == "omni" else "qwen3"]}
    flags |= {"reward_model_plugin": ["genrm"], "max_steps": 1, "max_model_len": 900}
    flags |= {"reward_template": [QWEN2_5 if judge == "omni" else "qwen"], "per_device_train_batch_size": 2}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, videos, **flags).finish()
    assert run.step_numbers == [1] and "Unable to extract a finite reward" in run.log, "a miniature gives no verdict"


@pytest.mark.parametrize(
    "family",
    [slow(name) for name in (QWEN2_5, "smolvlm", "gemma3_vision", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3")],
)
def test_a_young_adapter_on_a_bf16_base_is_served_unmerged(family, miniature, tmp_path):
    built = {name: functools.partial(build_vl, family=name) for name in ("qwen2_5_vl", "qwen3_vl")}
    built |= {"qwen3": build_text, "qwen3_5": build_qwen3_5}
    model = built[family](tmp_path / "model") if family in built else miniature(family)
    flags = COLOCATE | {"tuner_type": "lora", "torch_dtype": "bfloat16", "learning_rate": 1e-5}
    flags |= {"template": family} if family in built else {}
    flags |= {} if "qwen" in family else {"vllm_engine_kwargs": None}
    flags |= {"vllm_enable_prefix_caching": False} if family == "qwen3_5" else {}
    run = Trainer(tmp_path, model, family, questions(tmp_path / "rows.jsonl", *"abcd"), **flags).finish()
    assert json.loads((run.output / "args.json").read_text())["vllm_enable_lora"]
    assert not any("omni/lora_rounded_away" in step for step in run.steps) and not run.events("drift")


@pytest.mark.exhaustive
def test_a_recipes_server_serves_the_adapter_unmerged(miniature, videos, tmp_path):
    flags = {"tuner_type": "lora", "torch_dtype": "bfloat16", "lora_rank": 24, "learning_rate": 1e-5}
    run = launched(tmp_path, miniature(QWEN2_5), videos, **flags).finish()
    assert run.step_numbers == [1, 2, 3] and not any("omni/lora_rounded_away" in step for step in run.steps)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_an_error_of_the_client_ends_all_ranks_with_a_checkpoint(qwen3_server, tmp_path):
    rows = questions(tmp_path / "rows.jsonl", *"abcdefgh")
    with Trainer.on(qwen3_server, tmp_path, rows, ranks=2, **WATCHED) as run:
        run.pause_after_rollout(1)
        with run.paused():
            run.inject("client-error")
        run.fail()
    assert run.events("gave_up")[0]["checkpoint"] == str(run.output / "checkpoint-1")
    assert "injected on the main rank" in run.log and "is being ended" not in run.log


@pytest.mark.exhaustive
def test_any_error_on_one_rank_ends_the_other_and_is_named(miniature, tmp_path):
    with Trainer(tmp_path, miniature(QWEN3), QWEN3, questions(tmp_path / "a.jsonl", *"abcdefgh"), ranks=2) as run:
        run.inject("pass-rank-1-step-2", "raise")
        run.fail()
    assert time.time() - float((tmp_path / "faults" / "pass-rank-1-step-2.fired").read_text()) < 60
    (end,) = run.events("gave_up")
    assert end["cause"].startswith("Rank 1 has failed in step 2") and "RuntimeError: injected failure" in end["cause"]


@pytest.mark.parametrize(("family", "tuner"), [slow(QWEN3, {}), slow(QWEN2_5, LORA), slow("qwen3_vl", {})])
def test_under_fsdp2_all_ranks_gather_the_same_weights(family, tuner, miniature, kinds, tmp_path):
    """Of each step's groups, the ranks' differ in their media, in their variance, and in whether a prompt is shared."""
    model = build_vl(tmp_path / "model", family) if family == "qwen3_vl" else miniature(family)
    audio = kinds["image" if family == "qwen3_vl" else "audio"]
    hard = [media.row("Hard?"), kinds["video"], audio, media.row("?")]
    for row in hard[1:3]:
        hard[hard.index(row)] = row | {
            "messages": [{"role": "user", "content": row["messages"][0]["content"] + "Hard"}]
        }
    rows = media.write_rows(tmp_path / "rows.jsonl", [*hard, kinds["video"], hard[1]])
    flags = tuner | {"external_plugins": [PROBES, PLUGIN, CPU_FSDP], "fsdp": "fsdp2", "ranks": 2, "template": None}
    flags |= {"reward_funcs": ["often_tied"], "log_rollout_offpolicy_metrics": False, "dataset_shuffle": False}
    flags |= {"num_generations": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    flags |= COLOCATE | ({"template": family} if family == "qwen3_vl" else {})
    run = Trainer(tmp_path, model, family, rows, env={"OMNI_GRPO_WATCHDOG_TIMEOUT": 60}, **flags).finish()
    first, second = (read_lines(tmp_path / f"gathers-{rank}.jsonl") for rank in range(2))
    assert first == second and any("visual" in name for name in first)
    assert max(run.column("omni/logprob_gap")) <= 1e-4 and max(run.column("grad_norm")) > 0


@pytest.mark.exhaustive
def test_without_the_patch_fsdp2s_ranks_part(miniature, kinds, tmp_path):
    (off := tmp_path / "off.py").write_text(
        "from swift_omni_grpo import startup\n\nstartup.towers_under_fsdp = object\n"
    )
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("?"), kinds["video"]])
    flags = {"external_plugins": [PROBES, PLUGIN, CPU_FSDP, str(off)], "fsdp": "fsdp2", "ranks": 2, "max_steps": 1}
    flags |= COLOCATE | {"per_device_train_batch_size": 2, "env": {"OMNI_GRPO_WATCHDOG_TIMEOUT": 20}}
    Trainer(tmp_path, miniature(QWEN3), QWEN3, rows, **flags).fail()
    first, second = (read_lines(tmp_path / f"gathers-{rank}.jsonl") for rank in range(2))
    assert first[0] == second[0] and any(ours != theirs for ours, theirs in zip(first, second, strict=False))
