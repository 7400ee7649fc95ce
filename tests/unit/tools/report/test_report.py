"""The report, from records in the form that ms-swift and the plugin write them. tests/e2e checks a real run's."""

import json
import math
import os
import re
import subprocess
import sys
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from swift_omni_grpo.media import settings as stored_media
from swift_omni_grpo.rollout.sample_file import SampleFile
from swift_omni_grpo.tools.report.charts import Chart, Series
from swift_omni_grpo.tools.report.groups import groups_of
from swift_omni_grpo.tools.report.page import write_report
from swift_omni_grpo.tools.report.stored_run import load
from swift_omni_grpo.utils.events import EventLog
from tests.support.report import CLOSING, append, finish, group, log_step, start_run, text_of
from tests.support.runs import ROOT, read_lines
from tests.unit.test_cli import invoke


def seen(folder, **options):
    return text_of(write_report(folder, **options).path.read_text())


def command(*arguments):
    return invoke("report", *arguments)


def test_the_page_gives_the_figures_and_names_the_faults(tmp_path):
    run = start_run(tmp_path, steps=10, hub_token="hf_secret")
    log_step(run, 10, {"eval_reward": 0.75})
    events = EventLog(run / "omni_grpo")
    events.record("fault", step=2, phase="rollout", cause="the engine is dead")
    events.record("reconnected", step=2, seconds=93.6)
    events.record("skipped_step", step=6, kind="spike", traceback="line 7, in <module>")
    events.record("from_the_future", step=8, answer=[4, 2])
    append(run / "omni_grpo" / "quarantine.jsonl", {"format": 1, "step": 0, "file": "a.mp4", "reason": "it is empty"})
    finish(run, 10)
    text = seen(run)
    for expected in (
        "Finished", "step 10 of 10", "Reward 1 from 0.1", "Evaluation reward 0.75", "A step takes 4.0 s 75% in rollout",
        "Largest mismatch 1e-7", "1 step skipped", "Step 7: Skipped step", "Step 3: Server fault", "the engine is dead",
        "Recovered step 3", "seconds 93.6", "line 7, in <module>", "From the future step 9", "answer 4, 2",
        "a.mp4 step 1 it is empty",
    ):  # fmt: skip
        assert expected in text
    assert "hf_secret" not in text


def test_the_page_lists_the_optimizations_and_not_as_a_fault(tmp_path):
    start_run(tmp_path, 2)
    EventLog(tmp_path / "omni_grpo").record("optimizations", step=0, ruled_out_by={"this": None, "that": "<a> flag"})
    text = " ".join(text_of(write_report(tmp_path).path.read_text()).split())
    assert "this on that off because of <a> flag" in text and load(tmp_path).events == []


def test_the_status_follows_the_run(tmp_path):
    run = start_run(tmp_path, steps=0)
    status = lambda: write_report(run).status  # noqa: E731
    assert status().title == "Probably running" and "no step yet" in status().text
    log_step(run, 1)
    SampleFile(run / "omni_grpo").write(1, 10, group())
    assert status().title == "Running"
    for path in run.rglob("*.json*"):
        os.utime(path, (0, time.time() - 3600))
    assert status().title == "Silent" and "60 min ago" in status().text
    script = "import sys, pathlib, swift_omni_grpo.rollout.sample_file as s; s.SampleFile(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script + ".write(2, 10, {})", run / "omni_grpo"], check=True, cwd=ROOT)
    assert status().title == "Killed"
    append(run / "logging.jsonl", CLOSING)
    assert status().title == "Stopped early"
    EventLog(run / "omni_grpo").record("gave_up", step=1, cause="It was not back.", checkpoint="run/checkpoint-1")
    assert status().title == "Stopped by a fault" and "--resume_from_checkpoint run/checkpoint-1" in status().text
    log_step(run, 2)  # resumed in the same folder
    SampleFile(run / "omni_grpo").write(3, 10, group())
    assert status().title == "Running"
    finish(run, 2)
    assert status().title == "Finished"
    finish(empty := start_run(tmp_path / "empty", steps=0), 0)
    assert write_report(empty).status.title == "No step ran"


def test_what_cannot_be_read_is_counted_and_the_rest_is_shown(tmp_path):
    run = start_run(tmp_path, steps=3)
    log_step(run, 4, {"reward": math.nan, "grad_norm": math.inf, "omni/logprob_gap": math.nan})
    append(run / "omni_grpo" / "events.jsonl", {"format": 2, "event": "fault", "cause": "unknowable"})
    SampleFile(run / "omni_grpo").write(1, 10, {"completions": None})
    (run / "args.json").write_text('{"model": ')
    with (run / "logging.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"reward": 0.5, "note": "\xe4\xb8')
    text = seen(run)
    for expected in (
        "step 4 of 10", "Reward NaN", "Largest mismatch NaN", "1 not finite", "Step 4: Not finite", "norm: infinite",
        "1 line (not JSON)", "1 line (half-written", "events.jsonl: left out 1 line (in another format than 1",
        "args.json is missing or damaged", "group of step 1 is damaged",
    ):  # fmt: skip
        assert expected in text
    assert "unknowable" not in text


def test_a_resumed_run_continues_its_predecessor_as_far_as_the_checkpoint(tmp_path):
    first = start_run(tmp_path / "v9-20260101-000000", steps=7)
    EventLog(first / "omni_grpo").record("stall", step=7, cause="Rank 1 is frozen.")
    moved = f"/elsewhere/{first.name}/checkpoint-4"
    second = start_run(tmp_path / "v10-20260102-000000", steps=0, resume_from_checkpoint=moved)
    for step in (5, 6, 7, 6):  # and once more, in its own folder
        log_step(second, step, {"reward": -step})
    run = load(tmp_path)
    assert run.folder == second and run.series("reward") == [(1, 0.1), (2, 0.2), (3, 0.3), (4, 0.4), (5, -5), (6, -6)]
    text = seen(tmp_path)
    assert "Probably running" in text and "Rank 1 is frozen." in text and "Step 4: Resumed" in text
    assert "newest of 2 runs" in text


def test_without_samples_the_groups_come_from_ms_swifts_table(tmp_path):
    run = start_run(tmp_path, steps=9)
    for step in range(1, 10):
        table = {"step": [str(step)] * 3, "prompt": ["Why?"] * 3, "completion": [f"so{step}", "", "next group"]}
        table["media"] = [["a.mp4", "b.wav"]] * 3
        append(run / "completions.jsonl", table | {"mine": [1.0, math.nan, 0], "advantages": [0.7, -0.7, 0]})
    text = seen(run, groups=3, media=False)
    assert re.findall(r"so(\d)", text) == ["1", "5", "9"] and "next group" not in text
    assert "Completion mine Advantage so1 1 +0.7 empty NaN -0.7" in text
    (run / "checkpoint-9").mkdir()
    stored_media.save({"FPS": 5, "SAMPLING_RATE": 8000, "OMNI_GRPO_VIDEO_BACKEND": "pyav"}, run / "checkpoint-9")
    video, audio = (preview.job for preview in groups_of(load(run), 1)[0].media)
    assert (video.options["constants"]["FPS"], video.options["rate"]) == (5, None)
    assert (audio.kind, audio.options["rate"]) == ("audio", 8000)


@pytest.mark.parametrize("max_steps", [1, 25, 10_000])
def test_the_kept_samples_are_few_span_the_run_and_end_with_the_latest(tmp_path, max_steps):
    (tmp_path / "samples.jsonl").write_text('{"step": 0}\n{"step": "cut of')
    file = SampleFile(tmp_path)
    for step in range(1, max_steps + 1):
        file.write(step, max_steps, {})
    steps = [record["step"] for record in read_lines(file.path)]
    assert steps[:2] == [0, 1] and steps[-1] == max_steps and len(steps) <= 36
    assert max(map(int.__sub__, steps[1:], steps)) <= math.ceil(max_steps / 24)


def test_a_long_and_troubled_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    run = start_run(tmp_path, steps=0)
    for step in range(1, 10_001):
        log_step(run, step, {"grad_norm": 3e7 if step == 4321 else 1, "reward": math.sin(step)}, max_steps=10_000)
    records = [{"format": 1, "event": "replaced", "step": step, "cause": "x" * 5000} for step in range(0, 10_000, 5)]
    append(run / "omni_grpo" / "events.jsonl", {"format": 1, "event": "fault", "cause": "the only one"}, *records)
    SampleFile(run / "omni_grpo").write(1, 10_000, group("y" * 10**6))
    page = write_report(run).path.read_text()
    assert len(page) < 400_000 and "at most 3e7" in page and "the only one" in page and "Group replaced: 2,000" in page
    norms = Series("", 0, load(run).series("grad_norm"))
    band = Chart(range(1, 10_001), "", "", [norms], (), may_log=True).band(norms)
    assert min(float(y) for y in re.findall(r",([\d.]+)", band)) == pytest.approx(6.54, abs=0.01)  # 3e7 of 1e8


@given(st.lists(st.floats(-1e30, 1e30) | st.sampled_from([math.nan, math.inf]), min_size=1), st.booleans())
def test_every_point_lies_inside_its_chart(values, may_log):
    chart = Chart(range(len(values)), "", "", [Series("", 0, list(enumerate(values)))], (), may_log=may_log)
    places = [float(text) for text in re.split("[M, ]", chart.line(chart.series[0])) if text]
    assert len(places) == 2 * sum(map(math.isfinite, values)) and all(0 <= place <= 100 for place in places)
    assert 2 <= len(chart.y_ticks) <= 8


_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=5) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "text"]), inner),
    max_leaves=4,
)
_KEYS = [
    "step", "event", "time", "cause", "file", "reward", "grad_norm", "omni/seconds/sync", "eval_reward", "max_steps",
    "completions", "media", "prompt", "writer", "resume_from_checkpoint", "completion", "remaining_time",
]  # fmt: skip


@given(st.dictionaries(st.sampled_from(_KEYS), _JSON, min_size=4))
@example(values={"resume_from_checkpoint": "\ud800"})
def test_no_value_in_any_record_stops_the_report(tmp_path_factory, values):
    run = tmp_path_factory.mktemp("odd")
    for name in ("args.json", "logging.jsonl", *(f"omni_grpo/{n}.jsonl" for n in ("events", "quarantine", "samples"))):
        append(run / name, group() | {"format": 1, "global_step/max_steps": "1/2"} | values)
    assert "step 1 of 2" in seen(run, media=False)


def test_the_command_prints_the_page_and_explains_its_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    run = start_run(tmp_path / "demo" / "run", steps=1)
    (run / "checkpoint-1").mkdir()
    for given_folder in (run.parent, run / "checkpoint-1", run / "logging.jsonl"):
        assert command(given_folder).stdout == f"{run / 'report.html'}\n"
    assert command(run, "-o", tmp_path / "new" / "a.html").exit_code == 0 and (tmp_path / "new" / "a.html").exists()
    for arguments, message in (
        ([tmp_path / "none"], "is not a folder"),
        ([tmp_path], "holds no run"),
        ([run, "-o", run / "logging.jsonl"], "ends in .html"),
        ([run, "-o", run / "args.json" / "a.html"], "Cannot write"),
    ):
        result = command(*arguments)
        assert result.exit_code == 1 and message in result.stderr
    assert len(read_lines(run / "logging.jsonl")) == 1


def test_the_report_needs_neither_ms_swift_nor_torch():
    script = "import json, sys, swift_omni_grpo.tools.report.page; print(json.dumps(list(sys.modules)))"
    assert not {"swift", "torch"} & set(json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)))
