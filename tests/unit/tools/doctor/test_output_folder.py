import json

import pytest

from swift_omni_grpo.tools.doctor.output_folder import check_output_folder


@pytest.mark.parametrize(
    ("held", "flags", "refused"),
    [
        ("checkpoint-2", {}, "holds checkpoint-2 of an earlier run"),
        ("checkpoint-2", {"resume_from_checkpoint": "other/checkpoint-2"}, "holds checkpoint-2"),
        ("checkpoint-2", {"resume_from_checkpoint": "run/checkpoint-2"}, None),
        ("checkpoint-2", {"finetune": False, "mcore_model": "run/checkpoint-2"}, None),
        ("checkpoint-2", {"add_version": True}, None),
        ("logging.jsonl", {"dataset": ["b.jsonl"]}, "the log of a run on a.jsonl"),
        ("logging.jsonl", {}, None),
        ("logs", {"dataset": ["b.jsonl"]}, None),
    ],
)
def test_a_folder_with_another_run_is_refused(held, flags, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run" / held).mkdir(parents=True)
    (tmp_path / "run" / "args.json").write_text(json.dumps({"dataset": ["/data/a.jsonl"]}))
    args = {"output_dir": "run", "add_version": False, "dataset": ["a.jsonl"]} | flags
    found = [str(finding) for finding in check_output_folder(args)]
    assert refused in found[0] if refused else not found
