import json
import os

import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.data.convert import Request
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.answering import answer_batch
from swift_omni_grpo.tools.evaluation.plan import EvaluationPlan
from swift_omni_grpo.tools.evaluation.results import Answer, Results
from swift_omni_grpo.tools.evaluation.terminal import progress_and_log
from swift_omni_grpo.utils.upstream import PLUGIN_PATH
from tests.support.media import row, write_rows
from tests.unit.test_cli import invoke


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with `rows.jsonl` and `run/checkpoint-5`."""
    monkeypatch.chdir(tmp_path)
    (checkpoint := tmp_path / "run" / "checkpoint-5").mkdir(parents=True)
    (checkpoint / "config.json").write_text("{}")
    trained = {"reward_funcs": ["a"], "external_plugins": ["gone.py"], "enable_thinking": False}
    (checkpoint / "args.json").write_text(json.dumps(trained))
    write_rows(tmp_path / "rows.jsonl", [row("?")])
    return tmp_path


def plan_for(checkpoint, dataset, flags):
    return EvaluationPlan(checkpoint, Request(str(dataset)), flags, 1, dataset.parent)


def test_the_checkpoint_fills_in_what_the_user_leaves_out(folder):
    plan = plan_for("run/checkpoint-5", folder / "rows.jsonl", [])
    assert plan.rewards == ["a"] and "gone.py, which is not here" in plan.notes[0]
    assert " ".join(plan.flags).endswith(f"--enable_thinking False --external_plugins {PLUGIN_PATH}")


def test_the_users_flags_come_last(folder):
    (folder / "mine.py").touch()
    flags = "--reward_funcs b c --temperature 1 --external_plugins=mine.py"
    plan = plan_for("run/checkpoint-5", folder / "rows.jsonl", flags.split())
    assert plan.rewards == ["b", "c"] and not plan.notes
    assert " ".join(plan.flags).endswith(f"--temperature 1 --external_plugins {PLUGIN_PATH} mine.py")


def test_an_sft_checkpoint_is_sampled_without_top_k_and_top_p(folder):
    (folder / "run/checkpoint-5/args.json").write_text('{"top_k": null, "top_p": null, "temperature": 0.0}')
    plan = EvaluationPlan("run/checkpoint-5", Request("rows.jsonl"), ["--reward_funcs", "a"], 8, folder)
    assert "--temperature 1.0" in " ".join(plan.flags) and "--top_k -1 --top_p 1.0" in " ".join(plan.flags)


def test_a_model_id_needs_rewards_or_problem_types(folder):
    with pytest.raises(ConfigError, match="records no rewards"):
        plan_for("Qwen/Qwen2.5-Omni-7B", folder / "rows.jsonl", [])
    typed = write_rows(folder / "typed.jsonl", [row("?") | {"problem_type": "label"}])
    assert plan_for("Qwen/Qwen2.5-Omni-7B", typed, []).rewards == ["omni_auto"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "Did you mean run/checkpoint-5?"),
        ("run/checkpoint-6", "does not exist"),
        ("other/checkpoint-5", "does not exist"),
        ("--reward_funcs a run/checkpoint-5", "Give the checkpoint first"),
        ("run/checkpoint-5 --reward_funcs", "needs at least one name"),
        ("run/checkpoint-5 --external_plugins gone.py", "The plugin gone.py does not exist"),
        ("run/checkpoint-5 --val-dataset=x", "takes --dataset in the place of --val_dataset"),
        ("run/checkpoint-5 --output rows.jsonl", "is the input"),
        ("run/checkpoint-5 --output run", "is a folder"),
        ("run/checkpoint-5 --output rows.jsonl/out.json", "Cannot write"),
    ],
)
def test_mistakes_are_named_before_ms_swift_starts(arguments, message):
    result = invoke("eval", *arguments.split(), "--dataset", "rows.jsonl")
    assert result.exit_code == 1 and message in result.output


def test_what_native_code_and_children_print_goes_to_the_log(folder, capfd):
    with progress_and_log(folder / "eval.log"):
        os.write(1, b"native ")
        os.system("echo child >&2")
    os.write(2, b"after")
    assert (folder / "eval.log").read_text() == "native child\n" and capfd.readouterr() == ("", "after")


def test_a_row_that_fails_muted_counts_nowhere_and_media_out_of_reach_give_no_figure():
    def answer(rows, condition):
        fine = Answer("A", 1, "stop", [], modalities={"audio"}, unreachable={"image"}, scores={"a": 1.0})
        return [Problem(2, "fault") if condition == "muted" and each.line == 2 else fine for each in rows]

    answered, problems = answer_batch(answer, [Row(1, {}), Row(2, {})], 1)
    results = Results(["a"], bad_rows=problems)
    results.add(answered)
    summary = results.record()
    assert {name: score["scored"] for name, score in summary["scores"]["a"].items()} == {"whole": 1, "muted": 1}
    assert summary["bad_rows"] == [{"line": 2, "cause": "fault"}]
    assert "cannot be hidden" in summary["left_out"]["blanked"]


def test_a_bad_rows_cause_is_stored_without_a_key(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-0123456789")
    (stored,) = Results(["a"], bad_rows=[Problem(1, "made-up-0123456789 was refused")]).record()["bad_rows"]
    assert stored == {"line": 1, "cause": "*** was refused"}
