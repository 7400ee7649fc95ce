"""No command replaces its input, or an earlier result without --overwrite."""

import json
import os
import shutil
from unittest import mock

import pytest

from swift_omni_grpo.tools.demo import demos, stages
from tests.support import media, sources
from tests.support.report import start_run
from tests.support.runs import ROOT
from tests.unit.test_cli import invoke

INPUT, EARLIER = "is the input", "--overwrite"


def assert_refused(kept, words, *command):
    before, result = kept.read_bytes(), invoke(*command)
    assert result.exit_code == 1 and words in result.output, result.output
    assert kept.read_bytes() == before


@pytest.fixture
def clips(tmp_path):
    """A folder with its own table."""
    (folder := tmp_path / "clips" / "train").mkdir(parents=True)
    rows = [{"file_name": os.path.basename(path), "sentence": "A"} for path in sources.sounds(folder)]
    return media.write_rows(folder / "metadata.jsonl", rows)


@pytest.fixture
def evaluate(miniature, clips, tmp_path):
    """The start of an `eval` command, on a copy of a model."""
    model = shutil.copytree(miniature("qwen3_omni_moe"), tmp_path / "model")
    flags = "--model_type qwen3_omni_moe --torch_dtype float32 --max_new_tokens 1 --reward_funcs omni_choice"
    return "eval", model, "--dataset", clips.parent, *flags.split()


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_convert_keeps_a_folders_table(clips, tmp_path, flags):
    (link := tmp_path / "link.jsonl").symlink_to(clips)
    for source in (clips, clips.parent, clips.parents[1]):
        for output in (clips, link, clips.parent / ".." / "train" / clips.name):
            assert_refused(clips, INPUT, "convert", source, "-o", output, *flags)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (sources.saved_to_disk, "saved/train/state.json"),
        (sources.saved_to_disk, "saved/dataset_dict.json"),
        (sources.hub_layout, "set/data/train-00000-of-00001.parquet"),
        (sources.shards, "shard-1.tar"),
        (sources.kaldi, "segments"),
    ],
)
def test_convert_keeps_every_file_of_a_source(build, name, tmp_path):
    source = build(tmp_path)
    assert_refused(tmp_path / name, INPUT, "convert", *source, "-o", tmp_path / name, "--overwrite")


def test_convert_replaces_its_earlier_rows_only_when_told(clips):
    output = clips.with_name("rows.jsonl")
    command = "convert", clips.parent, "-o", output
    assert invoke(*command).exit_code == 0
    assert_refused(output, EARLIER, *command, "--instruction", "Again.")
    assert invoke(*command, "--instruction", "Again.", "--overwrite").exit_code == 0 and "Again." in output.read_text()
    assert invoke("convert", clips.parent).exit_code == 0
    assert_refused(clips.parents[1] / "train.swift.jsonl", EARLIER, "convert", clips.parent)


def test_eval_keeps_all_that_it_reads(evaluate, clips, tmp_path):
    (plugin := tmp_path / "mine.py").write_text("# rewards\n")
    for kept in (clips, clips.with_name("0.wav"), evaluate[1] / "config.json", plugin):
        assert_refused(kept, INPUT, *evaluate, "--external_plugins", plugin, "--output", kept, "--overwrite")


def test_eval_and_filter_replace_an_earlier_result_only_when_told(evaluate, clips, tmp_path):
    result, kept = evaluate[1] / "result.json", tmp_path / "kept.jsonl"
    assert invoke(*evaluate, "--output", result).exit_code == 0
    with mock.patch("swift_omni_grpo.tools.evaluation.plan.Conversion", side_effect=AssertionError("too late")):
        assert_refused(result, "--resume. Replace it with --overwrite", *evaluate, "--output", result)
    assert_refused(result, "Give one of them", *evaluate, "--output", result, "--resume", "--overwrite")
    assert invoke(*evaluate, "--output", result, "--num_samples", 2, "--overwrite").exit_code == 0
    record = json.loads(result.read_text())
    for score, sample in enumerate(record["rows"][0]["whole"]["samples"]):  # so that a row is kept, whatever was drawn
        sample["scores"]["omni_choice"] = score
    result.write_text(json.dumps(record))
    for read in (result, clips):
        assert_refused(read, INPUT, "filter", result, "-o", read, "--overwrite")
    kept.write_text("earlier")
    assert_refused(kept, EARLIER, "filter", result, "-o", kept)
    assert invoke("filter", result, "-o", kept, "--overwrite").exit_code == 0 and "messages" in kept.read_text()


def test_evaluations_of_the_same_second_have_their_own_results(evaluate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch("swift_omni_grpo.tools.evaluation.command.time", strftime=lambda _: "noon"):
        assert [invoke(*evaluate).exit_code for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.glob("*.json")} == {"eval-model-noon.json", "eval-model-noon-2.json"}


def test_a_report_is_refreshed_but_replaces_no_other_page(tmp_path):
    run = start_run(tmp_path, steps=2)
    assert [invoke("report", run).exit_code for _ in range(2)] == [0, 0]
    (page := run / "report.html").write_text("<html>My notes</html>")
    assert_refused(page, "It is no report", "report", run)
    assert invoke("report", run, "--overwrite").exit_code == 0 and "My notes" not in page.read_text()


@pytest.fixture
def earlier_demo(tmp_path):
    stages.Demo(folder := tmp_path / "demo", [], overwrite=False)
    (folder / "result.json").write_text("{}")
    return folder


@pytest.mark.parametrize("command", [["demo"], ["demo-speech"], ["demo-vision", ROOT / "examples" / "smolvlm.yaml"]])
def test_a_demo_keeps_an_earlier_one(command, earlier_demo):
    assert_refused(earlier_demo / "result.json", EARLIER, *command, "--output", earlier_demo)


def test_a_demo_that_is_told_to_overwrite_keeps_its_inputs_and_the_users_runs(earlier_demo):
    for at in range(24):
        (folder := earlier_demo / "data" / "digits" / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        media.wave(folder / f"{at}.wav", 0.1)
    recipe = shutil.copyfile(ROOT / "examples" / "smolvlm.yaml", earlier_demo / "logs" / "train.yaml")
    for command in (["demo-speech", "--recordings", folder.parent], ["demo-vision", recipe]):
        assert_refused(recipe, "which the demo would replace", *command, "--output", earlier_demo, "--overwrite")
    (earlier_demo / "runs").mkdir()
    with mock.patch.object(demos, "build_model", side_effect=KeyboardInterrupt):
        assert invoke("demo", "--output", earlier_demo, "--overwrite").exit_code == 130
    assert {path.name for path in earlier_demo.glob("[a-z]*")} == {"logs", "runs"}
