"""The report draws a step's timeline, and names the change that would gain most."""

import pytest

from swift_omni_grpo.tools.report.page import write_report
from tests.support.report import append, log_step, start_run, text_of

TIMELINE = {"format": 1, "step": 2, "ranks": 8, "workers": 2, "stale": False, "overlap": "<b>All</b> overlaps."}
TIMELINE |= {
    "trainer": [["rollout", 0, 3], ["forward", 3, 4]],
    "engine": [[0, 3]],
    "groups": [1, 3],
    "median_group": 0.5,
}


def page_of(folder, trainer_idle=0.5, engine_idle=0.5, **changes):
    start_run(folder, 0)
    log_step(folder, 1, {"omni/trainer_idle": trainer_idle, "omni/engine_idle": engine_idle})
    append(folder / "omni_grpo" / "timeline.json", TIMELINE | changes)
    return write_report(folder).path.read_text()


def test_the_timeline_leaves_a_gap_where_the_trainer_waits(tmp_path):
    page = page_of(tmp_path)
    trainer, engine = page.partition("The trainer's phases")[2].split("</svg>")[:2]
    assert trainer.count("<rect") == 1 and 'x="75.0%" width="25.0%"' in trainer
    assert 'x="0.0%" width="75.0%"' in engine and engine.count("<line") == 2
    assert "Step 2, in 4.0 s <b>All</b> overlaps." in text_of(page)


@pytest.mark.parametrize(
    ("idle", "changes", "advice"),
    [
        ((0.5, 0.5), {}, "Staleness, with --async_generate would gain most: about 2.00 times"),
        ((0.85, 0.15), {"median_group": 0.9}, "Twice the serving GPUs would gain most: about 1.35 times"),
        ((0.85, 0.15), {"median_group": 0.1}, "Staleness, with --async_generate would gain most: about 1.18 times"),
        ((0.04, 0.96), {"workers": 8}, "Half the serving GPUs would gain most: about 1.31 times"),
        ((0.0, 0.7), {"workers": 8, "stale": True}, "Half the serving GPUs would gain most: about 1.33 times"),
        ((0.02, 0.02), {"workers": 1, "stale": True}, "None of these changes"),
    ],
    ids=["balanced", "a crowded engine", "a long tail", "an idle engine", "an idle engine, stale", "nobody waits"],
)
def test_the_advice_follows_from_who_waits_and_why(idle, changes, advice, tmp_path):
    assert advice in text_of(page_of(tmp_path, *idle, **changes))


@pytest.mark.parametrize("damage", [{"trainer": []}, {"workers": 0}, {"groups": [float("nan")]}, {"engine": "?"}])
def test_a_damaged_timeline_costs_only_itself(damage, tmp_path):
    text = text_of(page_of(tmp_path, **damage))
    assert "timeline.json is damaged" in text and "A step takes" in text and "would gain" not in text
