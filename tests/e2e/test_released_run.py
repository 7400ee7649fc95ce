"""A run that a release stored opens, and goes on, in this one."""

import json
import subprocess
import sys

import pytest

from swift_omni_grpo.tools.report.page import write_report
from swift_omni_grpo.utils.processes import swift_command
from tests.support import media
from tests.support.runs import ROOT, Trainer, child_environment

FAMILY = "qwen2_5_omni"


@pytest.mark.exhaustive
@pytest.mark.parametrize("commit", ["3d57477", "035622e"])
def test_its_report_its_evaluation_and_its_resume(commit, miniature, tmp_path):
    """The release itself writes the run, from git's history: weights cannot be kept in the repository."""
    (release := tmp_path / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "swift_omni_grpo", "plugins"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
    (empty := tmp_path / "empty.mp4").touch()
    files = [str(empty), *(media.clip(tmp_path / f"{seed}.mp4", seed=seed) for seed in range(3))]
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("<video>Which?", videos=[file]) for file in files])
    (fragile := tmp_path / "fragile.py").write_text(
        "from swift_omni_grpo import reward\n\n\n@reward\ndef fragile(completion, trainer_state):\n"
        "    return 1 / trainer_state.global_step\n"
    )
    flags = {"external_plugins": [str(release / "plugins" / "omni_grpo.py"), str(fragile)], "max_completion_length": 1}
    flags |= {"reward_funcs": ["omni_choice", "fragile"], "per_device_train_batch_size": 8}
    flags |= {"save_strategy": "steps", "save_steps": 2, "env": {"FPS": 4}}
    command = ["env", f"PYTHONPATH={release}", *swift_command("rlhf")]
    old = Trainer(tmp_path / "old", miniature(FAMILY), FAMILY, rows, command=command, max_steps=2, **flags).finish()
    assert "unstored-secrets" not in old.log and "patches: " in old.log, "that was not the release"
    assert old.events("reward_failure") and [record["file"] for record in old.quarantined] == [str(empty)]

    report = write_report(old.output)
    assert (report.status.title, report.notes) == ("Finished", [])
    assert all(text in report.path.read_text() for text in ("empty.mp4", "Reward failed", "as the model got it"))

    checkpoint = old.output / "checkpoint-2"
    evaluate = ["eval", checkpoint, "--dataset", rows, "--reward_funcs", "omni_choice", "--device_map", "cpu", "--json"]
    ours = [sys.executable, "-m", "swift_omni_grpo"]
    for name, path in {"old.json": release, "new.json": ROOT}.items():
        env = child_environment() | {"PYTHONPATH": str(path)}
        result = json.loads(subprocess.check_output([*ours, *evaluate, "--output", name], cwd=tmp_path, env=env))
        assert result["complete"] and result["rows_scored"] == 3
    assert "3 rows" in subprocess.check_output([*ours, "compare", "old.json", "new.json"], cwd=tmp_path, text=True)

    flags |= {"resume_from_checkpoint": str(checkpoint), "env": {}}
    new = Trainer(tmp_path / "new", miniature(FAMILY), FAMILY, rows, max_steps=4, **flags).finish()
    assert new.step_numbers == [3, 4] and "unstored-secrets" in new.log and "Setting fps: 4.0" in new.log
    assert "Quarantined" not in new.log and new.quarantined == old.quarantined
    assert f"Steps up to 2 are those of {old.output}." in write_report(new.output).notes
