import json
import os

import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.launcher.resume import find_resumption


@pytest.fixture
def save(tmp_path):
    def write(name, time, state='{"max_steps": 30}', others=("optimizer.pt",)):
        (folder := tmp_path / name).mkdir(parents=True)
        trained = {"dataset": ["/data/rows.jsonl"], "tuner_type": "lora", "max_steps": 30}
        files = {"args.json": json.dumps(trained), "trainer_state.json": state} | dict.fromkeys(others, "")
        for order, (file, text) in enumerate(files.items()):
            (folder / file).write_text(text)
            os.utime(folder / file, (time + order, time + order))
        return folder

    return write


def found(folder, **values):
    return find_resumption({"output_dir": folder, "dataset": ["rows.jsonl"]} | values, print)


def test_the_newest_whole_checkpoint_of_the_last_run(save, tmp_path):
    assert found(tmp_path / "new") == ([], None)
    save("v0-old/checkpoint-25", 100)
    save("v1-new/checkpoint-9", 300)
    whole = save("v1-new/checkpoint-10", 200)
    save("v1-new/checkpoint-11", 400, state='{"max_st')
    save("v1-new/checkpoint-12", 500, others=())
    save("v1-new/checkpoint-13", 600, others=("optimizer.pt", "checkpoint-is-incomplete.txt"))
    save("v1-new/checkpoint-14-merged", 700)
    expected = f"--resume_from_checkpoint {whole} --output_dir {whole.parent} --add_version false"
    assert found(tmp_path) == (expected.split(), None)


def test_checkpoints_that_cannot_be_resumed_are_left_alone(save, tmp_path):
    save("checkpoint-30", 100, others=())
    assert found(tmp_path, add_version=False) == (["--add_version", "true"], None)


def test_a_finished_run_stays_so_unless_it_is_made_longer(save, tmp_path):
    last = save("checkpoint-30", 100)
    assert found(tmp_path, max_steps=30)[1] == last and found(tmp_path, max_steps=40)[1] is None


def test_another_runs_checkpoint_is_refused(save, tmp_path):
    save("checkpoint-3", 100)
    with pytest.raises(ConfigError, match=r"its dataset is rows\.jsonl, and the recipe's other\.jsonl"):
        found(tmp_path, dataset="other.jsonl")
    with pytest.raises(ConfigError, match="the recipe has none"):
        found(None)
