"""Bad gradients and bad rewards on one rank of two. One run for each way of sharding meets them all in turn."""

import json
import math
from pathlib import Path

import pytest

from tests.support import media
from tests.support.runs import PLUGIN, PROBES, Trainer, read_lines, slow

PLAN = {
    1: "spike",  # before there is any history
    3: "infinite gradient",
    4: "infinite reward",
    5: "reward never returns",
    6: "reward raises",
    8: "spike",
    **dict.fromkeys(range(11, 20), "nan"),
}
SKIPPED = [1, 3, 8, 11, 12, 13]


@pytest.mark.parametrize("sharding", ["ddp", slow("zero2"), slow("zero3")])
def test_bad_steps_change_nothing_and_endless_nan_stops_the_run(sharding, miniature, tmp_path):
    family = "qwen2_5_omni"
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"Question {number}?") for number in range(64)])
    env = {"TEST_PLAN": json.dumps(PLAN), "OMNI_GRPO_REWARD_TIMEOUT": 3, "OMNI_GRPO_MAX_SKIPPED_STEPS": 2}
    flags = {
        "external_plugins": [str(Path(PROBES).with_name("bad_signal.py")), PLUGIN],
        "reward_funcs": ["moody", "patient"],
        "num_generations": 8,  # one group, half on each rank
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 2,
        "max_steps": 19,
        "log_completions": True,
        "save_strategy": "steps",
        "save_steps": 9,
        "save_total_limit": 1,
    } | ({} if sharding == "ddp" else {"deepspeed": sharding})
    run = Trainer(tmp_path, miniature(family), family, rows, ranks=2, env=env, **flags).fail()
    changes = [read_lines(tmp_path / f"changed-{rank}.jsonl") for rank in (0, 1)]
    assert len(changes[0]) == 13, run.log[-6000:]
    for lines in changes:
        for state in ("weights", "adam"):
            assert [line["step"] for line in lines if not line[state]] == SKIPPED
    check_skips(run)
    check_rewards(run, {line["step"]: line["advantages"] for line in changes[0]})
    check_the_end(run)


def check_skips(run):
    skips = {event["step"] + 1: event for event in run.events("skipped_step")}
    assert {step: event["kind"] for step, event in skips.items()} == {
        step: "spike" if PLAN[step] == "spike" else "non_finite" for step in SKIPPED
    }
    assert {"name": "thinker.model.layers.0.mlp.up_proj", "norm": None} in skips[3]["modules"]
    assert all(".layers.0." in module["name"] for module in skips[3]["modules"])
    assert skips[8]["modules"][0]["norm"] > skips[8]["modules"][-1]["norm"] > 1e4
    asked = [line["prompt"][0] for line in read_lines(run.output / "completions.jsonl")]
    assert all(event["rows"][0].split("'")[1] in asked[step - 1] for step, event in skips.items() if step < 13)
    norms = run.column("grad_norm")
    assert norms[7] == pytest.approx(skips[8]["norm"], rel=1e-3)
    assert all(0 < norm < 100 for step, norm in enumerate(norms, 1) if step not in SKIPPED)
    assert run.column("omni/skipped_steps") == [sum(skipped <= step for skipped in SKIPPED) for step in range(1, 13)]


def check_rewards(run, advantages):
    failures = run.events("reward_failure")
    assert [(event["step"] + 1, event["reward"], event["kind"]) for event in failures] == [
        (4, "Moody", "non_finite"), (5, "Moody", "timeout"), (6, "Moody", "raised"),
    ]  # fmt: skip
    assert "time.sleep(3600)" in failures[1]["traceback"] and "KeyError" in failures[2]["traceback"]
    assert all(event["rows"][0].startswith("the row 'Question") for event in failures)
    assert run.column("omni/non_finite_rewards")[2:5] == run.column("omni/unscored_completions")[2:5] == [0, 1, 0]
    assert run.column("omni/reward_failures")[3:7] == [0, 1, 1, 0]
    assert all(map(math.isfinite, run.column("reward")))
    # What has no score is neither rewarded nor punished, while the rest of its group is.
    for step, unscored in {4: [4], 5: [4, 5, 6, 7], 6: [4, 5, 6, 7], 7: []}.items():
        assert [index for index, value in enumerate(advantages[step]) if abs(value) < 1e-4] == unscored


def check_the_end(run):
    good, latest = run.output / "checkpoint-9", run.output / "checkpoint-13"
    assert f"The last good checkpoint is {good}; " in run.log and "3 steps in a row were skipped" in run.log
    assert [event["checkpoint"] for event in run.events("gave_up")] == [str(good)]
    histories = [json.loads((folder / "omni_grpo_gradients.json").read_text()) for folder in (good, latest)]
    assert [history["skipped"] for history in histories] == [3, 6]
    applied = [norm for step, norm in enumerate(run.column("grad_norm"), 1) if step not in SKIPPED]
    assert histories[1]["norms"] == pytest.approx(applied, rel=1e-3)  # the guard's norm is the trainer's
    assert not run.events("warning"), "its answers of two tokens are cut off, but paid"
