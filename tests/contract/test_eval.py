"""`omni-grpo eval` on real miniatures, in this process. tests/support/eval_checks.py shows it on a trained one."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from swift_omni_grpo.tool_use.toolbox import Toolbox
from swift_omni_grpo.tools.evaluation.ablation import REQUEST_INDEX, Ablation, enable_ablation
from swift_omni_grpo.tools.evaluation.model import SwiftModel
from tests.support import media, sources
from tests.support.media import row
from tests.unit.test_cli import invoke

REWARDS = Path(__file__).parents[1] / "support" / "plugins" / "eval_rewards.py"
PIXELS = {"pixel_values", "pixel_values_videos"}


@pytest.fixture
def run(tmp_path):
    """run(checkpoint, rows, flags) gives the command's result, with the result file as `.record`."""

    def evaluate(checkpoint, rows, flags=""):
        output = tmp_path / "out.json"
        dataset = rows if isinstance(rows, Path) else media.write_rows(tmp_path / "rows.jsonl", rows)
        if "--resume" not in flags:
            output.unlink(missing_ok=True)
        result = invoke("eval", checkpoint, "--dataset", dataset, "--output", output, *flags.split())
        result.record = json.loads(output.read_text()) if output.exists() else None
        return result

    return evaluate


@pytest.fixture
def omni(run, miniature):
    common = f"--model_type qwen3_omni_moe --torch_dtype float32 --max_new_tokens 2 --external_plugins {REWARDS}"
    return lambda rows, flags: run(miniature("qwen3_omni_moe"), rows, f"{common} {flags}")


def encode(template, values, hidden=None):
    enable_ablation()
    template.set_mode("transformers")
    with mock.patch.object(template, "omni_ablation", Ablation(hidden), create=True):
        return template.encode(values | {REQUEST_INDEX: 0})


def differing(first, second):
    assert first["input_ids"] == second["input_ids"] and first.keys() == second.keys()
    return {name for name, value in first.items() if torch.is_tensor(value) and not torch.equal(value, second[name])}


def test_one_modality_goes_while_the_other_and_the_caches_stay(template, kinds):
    whole = encode(template, kinds["all three"])
    assert differing(whole, encode(template, kinds["all three"], "audio")) == {"input_features"}
    blanked = encode(template, kinds["all three"], "image")
    assert differing(whole, blanked) == PIXELS
    assert all(len(blanked[name].unique(dim=0)) == 1 for name in PIXELS)
    assert not differing(whole, encode(template, kinds["all three"]))


def test_hiding_gives_what_silent_and_black_files_give(template, tmp_path):
    text, image = "<image><audio><video>?", media.picture(tmp_path / "a.png", 64, 96)
    soundfile.write(silence := str(tmp_path / "silence.wav"), np.zeros(8000), 16000)
    Image.new("RGB", (96, 64)).save(black := str(tmp_path / "black.png"))
    loud = row(text, images=[image], audios=[media.wave(tmp_path / "a.wav", 0.5)])
    loud["videos"] = [media.clip(tmp_path / "a.mp4")]
    muted = encode(template, loud, "audio")["input_features"]
    assert torch.equal(muted[0], encode(template, loud | {"audios": [silence]})["input_features"][0])
    assert len(muted[1].unique()) == 1  # the video's
    blanked = encode(template, loud, "image")["pixel_values"]
    assert torch.equal(blanked, encode(template, loud | {"images": [black]})["pixel_values"])


def test_a_mixed_file_with_bad_rows_and_moody_rewards(omni, kinds, tmp_path):
    rows = [
        kinds["video"],
        row("<video>?", videos=[str(tmp_path / "gone.mp4")]),
        kinds["audio"] | {"solution": "B"},
        {"messages": [{"role": "nobody", "content": "?"}], "solution": "A"},
        {"query": "<image>Which?", "image": kinds["image"]["images"][0], "solution": "C"},
        row("long " * 300),
        row("<video>?", videos=[media.clip(tmp_path / "silent.mp4", sound=None)]),
    ]
    result = omni(rows, "--reward_funcs eval_later eval_touchy repetition --max_batch_size 16 --max_length 900")
    assert result.exit_code == 0, result.output
    record = result.record
    assert record["format"] == 1 and record["complete"] and record["rows_in_file"] == 7
    tried = {answers["line"]: [name for name in ("muted", "blanked") if name in answers] for answers in record["rows"]}
    assert tried == {1: ["muted", "blanked"], 3: ["muted"], 5: ["blanked"], 7: ["blanked"]}
    causes = {problem["line"]: problem["cause"] for problem in record["bad_rows"]}
    assert list(causes) == [2, 4, 6]
    assert "gone.mp4: it does not exist" in causes[2] and "nobody" in causes[4] and "max_length(900)" in causes[6]
    for condition in ("whole", "muted", "blanked"):
        assert record["scores"]["eval_later"][condition] == {"mean": 1.0, "scored": 2, "missing": 2}
        assert record["scores"]["eval_touchy"][condition] == {"mean": 1.0, "scored": 3, "missing": 1}
        assert record["scores"]["repetition"][condition]["scored"] == 4
    for said in ("1.000 (2 missing)", "4 of the file's 7 rows", "line 2: ", "line 3: eval_touchy raised ZeroDivision"):
        assert said in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward_funcs omni_choise", "Did you mean omni_choice?"),
        ("--reward_funcs eval_needy", "needs the column 'transcript'"),
        ("--reward_funcs omni_choice --max_new_token_ 1", "Did you mean --max_new_tokens?"),
        ("--reward_funcs omni_choice --max_batch_size many", "--max_batch_size/--max-batch-size: invalid int value"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(omni, flags, message):
    with mock.patch.object(SwiftModel, "__init__", side_effect=AssertionError("loaded")):
        result = omni([row("Which?")], flags)
    assert result.exit_code == 1 and message in result.output


def test_a_reward_that_keeps_failing_ends_it_and_the_scored_rows_are_kept(omni):
    result = omni([row("Which?")] + [row("Which?", "B")] * 9, "--reward_funcs eval_touchy --max_batch_size 1")
    assert result.exit_code == 1 and "On line 5, the reward eval_touchy raised ZeroDivisionError" in result.output
    assert not result.record["complete"] and len(result.record["rows"]) == 4


def test_an_evaluation_that_was_stopped_goes_on(omni):
    rows, flags = [row(f"{number}?") for number in range(6)], "--reward_funcs omni_choice --max_batch_size 2 --resume"
    whole, answer, asked = omni(rows, flags.removesuffix("--resume")).record, SwiftModel.answer, []

    def counted(model, batch, hidden):
        asked.extend(one.line for one in batch)
        if asked == [1, 2, 3, 4]:
            raise KeyboardInterrupt
        return answer(model, batch, hidden)

    with mock.patch.object(SwiftModel, "answer", counted):
        assert omni(rows, flags.removesuffix("--resume")).exit_code == 130
        assert "its rows differ" in omni(rows[1:], flags).output
        assert "its --max_new_tokens differ" in omni(rows, f"{flags} --max_new_tokens 3").output
        resumed = omni(rows, flags.replace("size 2", "size 4")).record
    assert asked == [1, 2, 3, 4, 3, 4, 5, 6] and resumed["complete"] and resumed["rows"] == whole["rows"]


def test_a_speech_table_gets_corpus_rates_by_column(omni, tmp_path):
    import jiwer

    sources.sounds(tmp_path)
    lines = ["id,audio,sentence,accent", "a,0.wav,A bad cab.,north", "b,1.wav,,north", "c,2.wav,Dab,south"]
    (tmp_path / "speech.csv").write_text("\n".join(lines))
    assert "--by acent is no column. Did you mean accent?" in omni(tmp_path / "speech.csv", "--by acent").output
    result = omni(tmp_path / "speech.csv", "--by accent")
    record, said = result.record, [one["whole"]["completion"].lower() for one in result.record["rows"]]
    assert [(one["id"], one["columns"]["accent"]) for one in record["rows"]] == [
        ("a", "north"),
        ("b", "north"),
        ("c", "south"),
    ]
    assert record["figures"]["wer"]["whole"]["value"] == jiwer.wer(["a bad cab", "", "dab"], said)
    assert record["scores"]["omni_wer"]["whole"]["missing"] == 1 and not record["reward_failures"]
    assert record["by"]["accent"]["south"]["figures"]["cer"]["whole"]["value"] == jiwer.cer("dab", said[2])
    assert "north (2)" in result.stdout and "--normalizer standard" in result.stdout


def test_samples_give_pass_rates_by_which_rows_are_filtered(omni, tmp_path):
    """The miniature draws any of A to D, and never Z."""
    rows = [row("Which?", solution) | {"id": solution} for solution in "AZB"]
    flags = "--reward_funcs omni_choice --max_new_tokens 1 --num_samples 32"
    assert "all of --num_samples would be one answer" in omni(rows, f"{flags} --temperature 0").output
    record = omni(rows, flags).record
    assert [len(one["whole"]["samples"]) for one in record["rows"]] == [32] * 3
    assert 0 < record["rows"][0]["whole"]["scores"]["omni_choice"] < 0.6
    assert record["figures"]["omni_choice pass@32"]["whole"]["value"] == pytest.approx(2 / 3)
    command = ("filter", tmp_path / "out.json", "-o", tmp_path / "kept.jsonl")
    assert "2 kept, 1 never right" in invoke(*command).output
    assert list(map(json.loads, (tmp_path / "kept.jsonl").read_text().splitlines())) == rows[::2]
    assert "has no muted answers" in invoke(*command, "--drop-muted").output
    media.write_rows(tmp_path / "rows.jsonl", rows[::-1])
    assert "has changed since it was evaluated" in invoke(*command, "--overwrite").output


def test_videos_whose_audio_is_dropped_are_pointed_out_in_a_sample(omni, kinds, monkeypatch):
    monkeypatch.setenv("USE_AUDIO_IN_VIDEO", "false")
    said = omni([kinds["video"]] * 5, "--reward_funcs omni_choice --val_dataset_sample 1").stdout
    assert "Not muted" in said and "USE_AUDIO_IN_VIDEO=true" in said and "1 of the file's 5 rows" in said


def test_a_wrong_media_root_is_an_error(omni):
    result = omni([row("<audio>?", audios=["/nowhere/a.wav"])] * 99, "--reward_funcs omni_choice")
    assert result.exit_code == 1 and "None of the 32 rows tried" in result.output and "/nowhere/a.wav" in result.output


def test_an_adapter_is_applied_with_what_it_was_trained_with(run, miniature, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen2_5OmniForConditionalGeneration

    base, adapter = miniature("qwen2_5_omni"), tmp_path / "adapter"
    torch.manual_seed(0)
    config = LoraConfig(target_modules=r"thinker\.model\..*[vo]_proj", init_lora_weights=False, lora_alpha=800)
    get_peft_model(Qwen2_5OmniForConditionalGeneration.from_pretrained(base), config).save_pretrained(adapter)
    trained = {"swift_version": "4.6.0", "model": str(base), "model_type": "qwen2_5_omni", "torch_dtype": "float32"}
    trained |= {"system": "Be brief.", "reward_funcs": ["eval_later"], "max_completion_length": 4}
    trained |= {"external_plugins": ["/gone/omni_grpo.py", str(REWARDS)], "columns": {"gold": "solution"}}
    (adapter / "args.json").write_text(json.dumps(trained))
    rows = [{"messages": [{"role": "user", "content": f"{number}?"}], "gold": "A"} for number in range(4)]

    result = run(adapter, rows, "--json")
    printed = json.loads(result.stdout)
    assert printed["scores"] == {"eval_later": {"whole": {"mean": 1.0, "scored": 4, "missing": 0}}}
    assert printed["max_new_tokens"] == 4 and list(printed["left_out"]) == ["muted", "blanked"]
    flags = "--model_type qwen2_5_omni --torch_dtype float32 --system Be_brief. --max_new_tokens 4"
    plain = run(base, [row(f"{number}?") for number in range(4)], f"{flags} --reward_funcs omni_choice")
    ours, theirs = ([answers["whole"] for answers in each.record["rows"]] for each in (result, plain))
    assert ours[0]["prompt_tokens"] == theirs[0]["prompt_tokens"]
    assert [answer["completion"] for answer in ours] != [answer["completion"] for answer in theirs]


def test_qwen3_5_is_blanked_and_has_no_audio_to_mute(run, kinds, tmp_path, monkeypatch):
    from swift.template import Template

    from tests.support.qwen3_5 import build_qwen3_5

    build_qwen3_5(tmp_path / "model")
    monkeypatch.setattr("qwen_vl_utils.vision_process.get_video_reader_backend", lambda: "decord")
    flags = (
        "--model_type qwen3_5 --template qwen3_5 --torch_dtype float32 --max_new_tokens 1 --reward_funcs omni_choice"
    )
    with mock.patch.object(Template, "data_collator", autospec=True, side_effect=Template.data_collator) as collate:
        both = row("<image><video>?", images=kinds["image"]["images"], videos=kinds["video"]["videos"])
        result = run(tmp_path / "model", [both], flags)
    assert "Not muted: the model gets no audio from any row." in result.stdout, result.output
    whole, blanked = (call.args[1][0] for call in collate.call_args_list)
    assert differing(whole, blanked) == PIXELS and all(len(blanked[name].unique(dim=0)) == 1 for name in PIXELS)


def test_a_base_model_and_its_checkpoint_compare_with_defaults(run, miniature, tmp_path):
    """The checkpoint remembers other rewards than the rows name, and reads a moved subset of the rows."""
    base, checkpoint = miniature("qwen3_omni_moe"), tmp_path / "checkpoint"
    shutil.copytree(base, checkpoint)
    trained = {"swift_version": "4.6.0", "reward_funcs": ["omni_format", "omni_choice", "eval_later"]}
    (checkpoint / "args.json").write_text(json.dumps(trained | {"external_plugins": [str(REWARDS)]}))

    def evaluate(model, name, lengths, first=0):
        (folder := tmp_path / name).mkdir()
        files = [media.wave(folder / f"{place}.wav", seconds) for place, seconds in enumerate(lengths)]
        rows = [
            row(f"<audio>{at}?", "ABC"[at % 3], audios=[files[at // 5]]) | {"problem_type": "multiple choice"}
            for at in range(first, 10)
        ]
        flags = "--model_type qwen3_omni_moe --torch_dtype float32 --max_new_tokens 1"
        result = run(model, media.write_rows(folder / "rows.jsonl", rows), flags)
        assert result.exit_code == 0, result.output
        return result, (tmp_path / "out.json").rename(folder / "result.json")

    result, before = evaluate(base, "before", [0.3, 0.4])
    assert "The rows are of 2 clips" in result.stdout and "gives nearly one answer to everything" in result.stdout
    after = evaluate(checkpoint, "after", [0.3, 0.4], first=3)[1]
    record = json.loads(invoke("compare", before, after, "--json").stdout)
    assert list(record["differences"]) == ["omni_format", "omni_choice", "omni_auto"] and record["unpaired"] == [3, 0]
    assert record["differences"]["omni_choice"] == record["differences"]["omni_auto"]
    said = invoke("compare", before, after).stdout
    assert said.splitlines()[-1].startswith("There is no evidence that B differs from A in omni_choice (+0.000")
    assert "Left out eval_later" in said
    refusal = invoke("compare", before, evaluate(base, "other", [0.5, 0.6])[1])
    assert refusal.exit_code == 1 and "other media" in refusal.output


def test_a_converted_source_takes_its_task(omni, tmp_path):
    sources.sounds(tmp_path)
    (table := tmp_path / "covost.csv").write_text("audio,sentence,translation\n0.wav,Un chat,A cat\n1.wav,Un lit,A bed")
    record = omni(table, "--task translation").record
    assert [one["solution"] for one in record["rows"]] == ["A cat", "A bed"] and "chrf" in record["figures"]


def test_a_result_holds_no_key_and_one_that_does_is_resumed_without_it(omni, tmp_path, monkeypatch):
    key, rows = "sk-made-up-0123456789", [row("Which?")]
    monkeypatch.setenv("OMNI_GRPO_JUDGE_API_KEY", key)
    given = json.dumps({"omni_grpo_judge_api_key": key}, separators=(",", ":"))
    flags = f"--reward_funcs omni_choice --model_kwargs {given}"
    result = omni(rows, f"{flags} --json")
    assert result.exit_code == 0 and key not in result.output + json.dumps(result.record)
    earlier = {name: value for name, value in result.record.items() if name != "scoring"}
    earlier["rows"][0]["whole"] |= {"completion": "A", "scores": {"omni_choice": 0.0}}
    (tmp_path / "out.json").write_text(json.dumps(earlier | {"flags": [*earlier["flags"], "--model_kwargs", given]}))
    resumed = omni(rows, f"{flags} --resume")
    assert resumed.exit_code == 0 and key not in json.dumps(resumed.record), resumed.output
    assert resumed.record["scores"]["omni_choice"]["whole"]["mean"] == 1, "an earlier release's scores are renewed"


def test_the_tools_run_and_the_scores_come_with_and_without_them(omni, kinds, monkeypatch):
    watch = '<tool_call>{"name": "watch", "arguments": {"start": 1, "end": 2}}</tool_call>'
    answer = Toolbox.answer
    monkeypatch.setattr(Toolbox, "answer", lambda box, _, turn: answer(box, watch if turn == 1 else "", turn))
    rows = [kinds["video"] | {"evidence": [1, 2]}, kinds["text"] | {"evidence": [1, 2]}]
    flags = "--reward_funcs omni_evidence --max_new_tokens 40 --temperature 1 --multi_turn_scheduler omni_tools"
    result = omni(rows, flags)
    scores = {name: score["mean"] for name, score in result.record["scores"]["omni_evidence"].items()}
    assert scores == {"whole": 0.5, "no_tools": 0, "muted": 0.5, "blanked": 0.5}
    video, text = result.record["rows"]
    assert video["whole"]["tool_calls"][0]["span"] == [1, 2] and text["whole"]["tool_calls"][0]["outcome"] == "bad"
    assert video["whole"]["prompt_tokens"] > video["no_tools"]["prompt_tokens"] + 500
    assert "1.00 calls on average. 1 were bad" in result.output
    assert "its tools differ" in omni(rows, f"{flags} --max_turns 2 --resume").output
