"""The doctor on data sets, and the checks that run when the plugin starts."""

import json
import logging
import os
from unittest import mock

import pytest

from swift_omni_grpo import reward
from swift_omni_grpo.errors import ConfigError
from tests.support import media
from tests.support.doctor import diagnose, pretend_installed, summary, write_recipe
from tests.support.runs import COLOCATE, PLUGIN

QWEN3 = "qwen3_omni_moe"
TEXT = media.row("Which?")


@pytest.fixture
def check(miniature, tmp_path):
    def run(rows, name="rows.jsonl", most=None, suffix="", **changes):
        path = tmp_path / name
        if isinstance(rows, list):
            media.write_rows(path, rows)
        else:
            path.write_bytes(rows if isinstance(rows, bytes) else rows.encode())
        return diagnose(write_recipe(tmp_path, miniature(QWEN3), QWEN3, f"{path}{suffix}", **changes), rows=most)

    return run


@pytest.mark.parametrize("with_audio", [True, False])
def test_the_counted_length_is_the_encoded_one(template, kinds, with_audio, monkeypatch):
    from swift_omni_grpo.rollout.engine_input import PROMPT, encoder_demand, engine_input
    from swift_omni_grpo.tools.doctor.prompt_size import inputs_of, measure

    monkeypatch.setattr(template, "use_audio_in_video", with_audio)
    monkeypatch.setattr(template, "mode", "transformers")
    for name, row in kinds.items():
        size, encoded = measure(template, inputs_of(row)), template.encode(row)
        assert size.tokens == len(encoded["input_ids"]), name
        assert size.demand == encoder_demand({PROMPT: engine_input(template, encoded)}), name


def test_each_bad_row_is_named_by_its_line(check, kinds, tmp_path):
    truncated, empty, html, missing, _ = media.bad_videos(tmp_path)
    rows = [
        TEXT,
        {"messages": [{"role": "person", "content": "?"}], "solution": "A"},
        *(media.row("<video>?", videos=[path]) for path in (truncated, empty, html, missing)),
        media.row("<image><image>?", images=kinds["image"]["images"]),
        media.row("<image>?", images=kinds["two images"]["images"]),
        media.row("Without a tag?", images=kinds["image"]["images"]),
        media.row("?", solution=""),
        media.row("x" * 300),
        media.row("x" * 230),
    ]
    limits = {"vllm_max_model_len": 256, "vllm_limit_mm_per_prompt": {"image": 1}, "max_completion_length": 32}
    found = check("\n" + "".join(json.dumps(row) + "\n" for row in rows), **COLOCATE | limits)
    lines = {
        (f.level, f.code): [int(part.partition(":")[0].split()[0]) for part in f.message.split(".jsonl, line ")[1:]]
        for f in found.findings
    }
    assert lines == {
        ("error", "dropped-rows"): [3],
        ("error", "media"): [4, 5, 6, 7],
        ("error", "tags"): [8],
        ("warning", "tags"): [9],
        ("error", "media-limit"): [9],
        ("error", "reward-blind"): [11],
        ("error", "too-long"): [12],
        ("warning", "too-long"): [13],
    }, found
    assert f"{missing}: it does not exist" in found.render() and "'role': 'person'" in found.render()


def test_an_index_for_a_solution_and_media_that_nothing_reads_are_named(check, kinds):
    options = {"options": ["a cat", "a dog"]}
    found = check([TEXT | options | {"solution": 1}] * 2)
    assert summary(found) == ["error solution-index"] and "the solution is 1" in found.render()
    assert summary(check([media.row("Which?\nA. a cat\nB. a dog", solution="0")] * 2)) == ["error solution-index"]
    assert check([TEXT | {"options": ["1", "2"], "solution": 1}] * 2).findings == []
    found = check([TEXT | {"audio_path": kinds["audio"]["audios"][0]}] * 2)
    assert summary(found) == ["error unread-media"] and "audio_path holds" in found.render()
    assert check([kinds["audio"] | {"source": "interview.mp4"}] * 2).findings == []


@pytest.mark.parametrize("path", ["clips/abcd", "data/audio/00001", "my clip1", "gone.wav", "file:///gone%20too.wav"])
def test_a_missing_path_is_named_however_it_is_spelt(check, path):
    text = check([media.row("<audio>?", audios=[path])] * 2).render()
    assert f"{path.removeprefix('file://').replace('%20', ' ')}: it does not exist" in text


def test_a_wrong_checkpoint_is_named_and_nothing_else(check):
    found = check([TEXT] * 2, resume_from_checkpoint="output/checkpoint-70")
    assert summary(found) == ["error resume"] and "output/checkpoint-70" in found.render()


def test_a_rare_bad_file_is_a_warning_since_a_run_survives_it(check):
    rows = [TEXT] * 100 + [media.row("<video>?", videos=["gone.mp4"])]
    assert summary(check(rows)) == ["warning media"]
    assert check(rows, most=3).findings == []


def test_rows_that_share_a_line_are_counted_and_named_one_by_one(check):
    found = check(json.dumps([TEXT] * 100 + [media.row("<video>?", videos=["gone.mp4"])] * 2), "array.json")
    assert summary(found) == ["error media"] and "array.json, row 102: " in found.render()


def test_rows_are_counted_after_sampling_and_splitting(check):
    assert summary(check([TEXT])) == ["error too-few-rows"]
    assert check([TEXT], suffix="#2").findings == []
    split = {"split_dataset_ratio": 0.5, "per_device_eval_batch_size": 4}
    assert "has 1 row, fewer than one batch of 2" in check([TEXT] * 2, **split).render()


LINE = json.dumps(TEXT)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("windows.jsonl", f"\ufeff{LINE}\r\n\r\n{LINE}", None),
        ("array.json", json.dumps([TEXT] * 2, indent=2), None),
        ("table.csv", "query,solution\nWhich?,A\nWhich?,B\n", None),
        ("semicolons.csv", "query;solution\nWhich?;A\nWhich?;B\n", "A CSV file needs commas"),
        ("wide.jsonl", f"{LINE}\n{LINE}\n".encode("utf-16"), "not UTF-8"),
        ("cut.jsonl", f"{LINE}\n{LINE[:-9]}", "cut.jsonl, line 2: this row is not valid JSON"),
        ("nan.jsonl", [TEXT | {"n": 1}, TEXT | {"n": float("nan")}], "Line 2 holds NaN"),
        ("empty.jsonl", "", "holds no rows"),
        ("rows.ndjson", f"{LINE}\n{LINE}\n", "picks a reader by the ending"),
        ("dates.jsonl", [TEXT | {"day": "2024-01-31"}] * 2, "day '2024-01-31' becomes datetime"),
        ("answer.jsonl", [{"messages": TEXT["messages"], "answer": "A"}] * 2, "needs the column solution"),
    ],
)
def test_files_as_people_save_them(check, name, content, words):
    found = check(content, name)
    assert words in found.render() if words else found.findings == [], found
    assert "check-failed" not in found.render()


def test_a_reward_of_the_users_is_tried_too(check):
    reward(lambda completion, solution: completion == solution, name="doctor_exact")
    reward(lambda completion, solution: completion == solution.lower(), name="doctor_lower")
    reward(lambda completion, solution: int(solution), name="doctor_raises")
    found = check([TEXT] * 2, reward_funcs=["doctor_exact", "doctor_lower", "doctor_raises", "format"])
    assert summary(found) == ["warning reward-blind", "warning reward-raised"], found
    assert "doctor_lower scores the solution no higher" in found.render()


class WeightsWouldLoad(Exception):
    pass


@pytest.fixture
def start(miniature, videos, tmp_path, monkeypatch):
    """Starts `swift rlhf`'s pipeline, as far as the weights."""
    from swift.pipelines.train.rlhf import SwiftRLHF

    def stop(pipeline):
        raise WeightsWouldLoad(pipeline.args)

    monkeypatch.setattr(SwiftRLHF, "_prepare_model_tokenizer", stop)

    def run(*flags):
        common = f"--rlhf_type grpo --model {miniature(QWEN3)} --dataset {videos} --output_dir {tmp_path} --use_cpu"
        common += f" --reward_funcs omni_choice --num_generations 2 --report_to none --external_plugins {PLUGIN}"
        with mock.patch.object(os, "environ", os.environ), mock.patch.dict(os.environ):  # `datasets` replaces it
            SwiftRLHF([*common.split(), "--per_device_train_batch_size", "16", "--bf16", "false", *flags])

    return run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gradient_accumulation_steps", "2"], "has 8 rows, fewer than one batch of 16"),
        (["--reward_funcs", "omni_choise"], "Did you mean omni_choice"),
    ],
)
def test_a_certain_failure_stops_a_run_before_its_weights_load(start, flags, words, monkeypatch):
    with pytest.raises(ConfigError, match=words):
        start(*flags)
    monkeypatch.setenv("OMNI_GRPO_STARTUP_CHECKS", "false")
    with pytest.raises(WeightsWouldLoad):
        start(*flags)


def test_only_the_doctor_may_see_several_gpus_from_one_process(check, start, monkeypatch):
    monkeypatch.setattr("swift.arguments.sft_args.is_mp", lambda: True)
    assert check([TEXT] * 2, deepspeed="zero3").findings == []
    with pytest.raises(ValueError, match="not compatible with `device_map`"):
        start("--deepspeed", "zero3")


def test_a_server_that_cannot_split_the_heads_does_not_start(miniature):
    from swift.arguments import RolloutArguments

    with pytest.raises(ConfigError, match="vllm_tensor_parallel_size 4 cannot split"):
        RolloutArguments(model=str(miniature(QWEN3)), external_plugins=[PLUGIN], vllm_tensor_parallel_size=4)


def test_a_run_that_can_work_is_only_warned_and_reads_its_data_once(start, monkeypatch, tmp_path):
    from swift.dataset import load_dataset

    pretend_installed(monkeypatch, tmp_path, "sglang", "0.5.9", ["transformers==4.57.1"])
    with (
        mock.patch.object(logging.getLogger("swift"), "warning") as warn,
        mock.patch("swift.arguments.base_args.base_args.load_dataset", wraps=load_dataset) as loads,
    ):
        with pytest.raises(WeightsWouldLoad) as reached:
            start()
        assert len(reached.value.args[0].load_dataset()[0]) == 8 and loads.call_count == 1
    assert sum("sglang 0.5.9 needs transformers==4.57.1" in str(call) for call in warn.call_args_list) == 1


def test_tools_are_checked_and_their_descriptions_count_towards_the_prompt(check, kinds, monkeypatch):
    from swift_omni_grpo.tool_use import registry

    def look_up(word: str, *, glossary):
        """Look a word up."""

    flags = COLOCATE | {"multi_turn_scheduler": "omni_tools", "vllm_max_model_len": 4096}
    assert not [one for one in summary(check([kinds["video"]] * 8, **flags)) if "note" not in one]
    monkeypatch.setitem(registry.registered, "look_up", registry.Tool.of(look_up))
    found = summary(check([kinds["video"]] * 8, **flags | {"vllm_max_model_len": 1024}))
    assert {"error tool-column", "warning tool-room", "error too-long"} <= set(found), found
    assert "error tools-need-vllm" in summary(check([kinds["video"]] * 8, multi_turn_scheduler="omni_tools"))
