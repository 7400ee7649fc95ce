import itertools
import json
import os
import re
from unittest import mock

import pytest

from swift_omni_grpo.tools.data.command import FORMAT_NAMES
from swift_omni_grpo.tools.data.formats import FORMATS
from tests.support.media import write_rows
from tests.support.published import SAMPLES, WINDOW, aqa, avqa, omni, time_r1, write_media
from tests.unit.test_cli import invoke


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("root"))


@pytest.fixture
def run(root, tmp_path):
    """run(rows or bytes, flags...) gives the command's result, with the written rows as `.rows`."""

    def convert(content, *flags):
        source, output = tmp_path / "in.json", tmp_path / "in.swift.jsonl"
        source.write_bytes(content) if isinstance(content, bytes) else write_rows(source, content)
        result = invoke("convert", source, "--media-root", root, "--overwrite", *flags)
        assert result.exception is None or isinstance(result.exception, SystemExit)
        result.rows = list(map(json.loads, output.read_bytes().splitlines())) if output.exists() else None
        return result

    return convert


def prompt(row):
    (message,) = row["messages"]
    return message["content"]


def test_the_flag_offers_every_format(run):
    assert re.split(", | or ", FORMAT_NAMES.rstrip(".")) == list(FORMATS) == list(SAMPLES)
    assert run([aqa()], "--format", "R1-AQA").rows
    assert "Did you mean r1-aqa?" in run([aqa()], "--format", "r1-aq").output


def test_avqa(run, root):
    result = run(SAMPLES["avqa-r1-6k"])
    first, second = result.rows
    assert prompt(first).startswith("<image><audio>What makes the sound? 什么声音?\nA. a drill\nB. a kettle\nC. rain\n")
    assert first["images"] == [f"{root}/images/0.png"] and first["audios"] == [f"{root}/audios/0.wav"]
    assert (first["solution"], second["solution"], first["problem_type"]) == ("B", "D", "multiple choice")
    assert "2 rows from AVQA-R1-6K" in result.output and "--reward_funcs omni_choice omni_format" in result.output


def test_avqa_rows_of_other_types_keep_their_own(run):
    counting = avqa(problem_type="numerical", options=[], solution=3, path="videos/cut.mp4", data_type="video")
    result = run([avqa(), counting])
    assert [row["problem_type"] for row in result.rows] == ["multiple choice", "numerical"]
    assert result.rows[1]["solution"] == "3" and prompt(result.rows[1]).startswith("<video>What")
    assert "--reward_funcs omni_auto" in result.output


def test_r1_aqa_counts_its_answer_from_zero(run):
    result = run([aqa(), aqa(answer="3")])
    assert [row["solution"] for row in result.rows] == ["B", "D"]
    assert result.rows[0]["options"] == ["A. a bell", "B. a phone", "C. A. A. Milne", "D. 4"]
    assert "<think>" not in prompt(result.rows[0]) and "OMNI_GRPO_FORMAT_TAGS=answer" in result.output


def test_r1_omni_has_one_tag_for_its_one_file_and_keeps_the_label_from_the_model(run):
    result = run([*SAMPLES["r1-omni"], omni(question="<video>Feeling? Use <answer> tags.")])
    assert [row["solution"] for row in result.rows] == ["sad", "happy", "sad"]
    assert prompt(result.rows[0]).startswith("<video>How does") and "sad" not in prompt(result.rows[0])
    assert prompt(result.rows[2]) == "<video>Feeling? Use <answer> tags."
    assert "USE_AUDIO_IN_VIDEO=true" in result.output


def test_time_r1_gets_its_window_only_where_the_file_is_still_uncut(run):
    named = time_r1(video="gone_00:00:06:000_00:00:09:000.mp4", **WINDOW)
    rows = run([*SAMPLES["time-r1"], named, time_r1(video="gone.mp4", **WINDOW)]).rows
    window = {"video_start": 6.0, "video_end": 9.0}
    assert [row.get("chat_template_kwargs") for row in rows] == [None, window, None, None, window]
    assert {row["solution"] for row in rows} == {"1.0 to 2.5"}
    assert [repr(row["duration"]) for row in rows[:2]] == ["12.0", "3.0"]


@pytest.mark.parametrize("name", SAMPLES)
def test_however_it_was_saved_the_result_is_the_same(run, name):
    rows = SAMPLES[name]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    expected = run(rows).rows
    for text in (lines, json.dumps(rows, indent=4).replace("\n", "\r\n")):
        result = run(text.encode("utf-8-sig"), "--format", name)
        assert result.exit_code == 0 and result.rows == expected


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (avqa(), avqa(solution="<answer>E</answer>"), "'E' is not the letter of one of its 4 options"),
        (avqa(), avqa(solution="<answer></answer>"), "no single answer"),
        (avqa(), avqa(path={"image": "images/0.png"}), "path names no audio"),
        (avqa(), avqa(path="images/0.png"), "data_type must be image, video or audio"),
        (avqa(), aqa(), "it has no problem"),
        (aqa(), aqa(answer=4), "'4' is not the index (from 0) of one of its 4 options"),
        (aqa(), aqa(answer=-1), "'-1' is not the index"),
        (aqa(), aqa(answer="a phone"), "answer is 'a phone'"),
        (aqa(), aqa(question_text=None), "question_text is None"),
        (omni(), omni() | {"conversations": []}, "one human turn and then one gpt turn"),
        (time_r1(), time_r1(timestamp=[3, 1]), "must end after it starts"),
        (time_r1(), time_r1(timestamp=[7, 8], **WINDOW), "after the duration"),
        (time_r1(), time_r1(duration=float("nan")), "duration is nan"),
        (time_r1(), time_r1(video_start=40, video_end=43), "lasts 12.0 s, so it is neither the clip"),
    ],
)
def test_a_faulty_row_stops_the_file_unless_it_may_be_skipped(run, good, bad, cause):
    result = run([good, bad])
    assert result.exit_code == 1 and result.rows is None
    assert "line 2: " in result.output and cause in result.output
    result = run([good, bad], "--skip-bad")
    assert len(result.rows) == 1 and "Left out 1 rows" in result.output and cause in result.output


def test_missing_media_are_reported_and_other_spellings_are_found(run, root):
    paths = ["gone.wav", "audios\\0.wav", str(root / "audios/0.wav"), "http://127.0.0.1/0.wav"]
    rows = [aqa(audio_path=path) for path in paths]
    result = run(rows)
    assert [row["audios"][0] for row in result.rows] == [f"{root}/gone.wav", paths[2], paths[2], paths[3]]
    assert f"media of 1 of these rows are missing:\n  line 1: no file {root}/gone.wav" in result.output
    assert len(run(rows, "--skip-bad").rows) == 3


def test_an_unknown_layout_is_told_what_each_format_needs(run):
    said = run([{"question": "?"}]).output
    assert "r1-aqa: question_text, multi_choice" in said and "--columns clip=audio" in said
    assert "ms-swift rows already" in run([{"messages": []}]).output


def test_an_instruction_of_ones_own(run):
    assert prompt(run([omni()], "--instruction", "Say sad or happy.").rows[0]).endswith("feel?\nSay sad or happy.")


def test_neither_the_input_nor_an_earlier_output_is_lost(run, tmp_path):
    earlier = run([aqa()]).rows
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "in.json")
    assert "is the input" in run([omni()], "-o", tmp_path / "link.jsonl").output
    assert json.loads((tmp_path / "in.json").read_text()) == omni()
    # Masking keys in the error's message encodes too.
    outcomes = itertools.chain(["{}", OSError(28, "No space left on device")], itertools.repeat('""'))
    with mock.patch("json.JSONEncoder.encode", side_effect=outcomes):
        result = run(b'{"question_text": "?", "multi_choice": ["x"], "answer": 0, "audio_path": "a"}\n' * 2)
    assert "No space left" in result.output and result.rows == earlier
    assert sorted(os.listdir(tmp_path)) == ["in.json", "in.swift.jsonl", "link.jsonl"]
