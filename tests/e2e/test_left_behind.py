"""What a run leaves behind works under plain `swift infer` elsewhere, and no later run replaces it."""

import json
import shutil

import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.processes import Child, swift_command
from tests.support import media
from tests.support.runs import LORA, MEDIA, PLUGIN, PROBES, Trainer, child_environment, read_lines
from tests.support.warm import warm_command

FAMILY = "qwen2_5_omni"
SAVED = LORA | {"save_strategy": "steps", "max_steps": 1}
TEMPLATE = """from copy import deepcopy

from markers import NAME
from swift.template import TEMPLATE_MAPPING, register_template

meta = deepcopy(TEMPLATE_MAPPING["qwen2_5_omni"])
meta.template_type = NAME
register_template(meta)
"""


def swift(folder, *words, code=0, without_package=False):
    """Run a command in a shell that says nothing of media."""
    env = {k: v for k, v in child_environment().items() if k not in MEDIA} | {
        k: str(v) for k, v in recipes.LOCAL.items()
    }
    command, log = warm_command(*map(str, words)), folder / "command.log"
    if without_package:
        (folder / "site").mkdir(exist_ok=True)
        (folder / "site" / "sitecustomize.py").write_text("import sys\n\nsys.modules['swift_omni_grpo'] = None\n")
        # ms-swift's default reader needs ffmpeg for a video's audio.
        command = ["env", f"PYTHONPATH={folder / 'site'}", "SWIFT_AUDIO_LOAD_BACKEND=soundfile_pyav"]
        command += swift_command(*words)
    log.unlink(missing_ok=True)
    with Child(command, env=env, log=log, cwd=folder) as child:
        assert child.process.wait(300) == code, log.read_text()[-4000:]
    return log.read_text()


def infer(folder, rows, *words, **options):
    (answers := folder / "answers.jsonl").unlink(missing_ok=True)
    flags = ["--val_dataset", f"{rows}#1", "--max_new_tokens", 1, "--device_map", "cpu", "--result_path", answers]
    log = swift(folder, "infer", *words, *flags, **options)
    assert options.get("code") or len(read_lines(answers)) == 1
    return log


def as_trained(log):
    return all(f"Setting {setting}" in log for setting in ("use_audio_in_video: True", "video_max_token_num: 16"))


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_a_checkpoint_and_its_merge_keep_their_template_and_their_media(miniature, videos, tmp_path):
    (home := tmp_path / "first").mkdir()
    (home / "mine.py").write_text(TEMPLATE)
    (home / "markers.py").write_text("NAME = 'mine'\n")
    (home / "private.py").write_text("KEY = 'of a reward'\n")
    plugins = [PROBES, shutil.copy(PLUGIN, home), str(home / "mine.py"), str(home / "private.py")]
    run = Trainer(home, miniature(FAMILY), FAMILY, videos, external_plugins=plugins, template="mine", **SAVED).finish()
    copy = shutil.copytree(run.output / "checkpoint-1", tmp_path / "copy")
    shutil.rmtree(home)
    assert {path.name for path in copy.rglob("*.py")} == {"mine.py", "markers.py", "omni_grpo_load.py"}
    assert as_trained(infer(tmp_path, videos, "--adapters", copy))
    swift(tmp_path, "export", "--adapters", copy, "--merge_lora", "true", "--output_dir", "merged")
    assert as_trained(infer(tmp_path, videos, "--model", "merged"))

    # A machine without the package.
    stored = copy / "args.json"
    stored.write_text(stored.read_text().replace("/swift_omni_grpo/plugins/", "/gone/"))
    said = infer(tmp_path, videos, "--adapters", copy, code=1).strip().splitlines()[-1]
    assert "--external_plugins" in said and "omni_grpo_load.py" in said
    loader = ["--external_plugins", copy / "omni_grpo_load.py"]
    swift(tmp_path, "export", "--adapters", copy, "--merge_lora", "true", *loader, without_package=True)
    loader = ["--external_plugins", "copy-merged/omni_grpo_load.py"]
    log = infer(tmp_path, videos, "--model", "copy-merged", *loader, without_package=True)
    assert as_trained(log) and "swift-omni-grpo 0." not in log


@pytest.mark.exhaustive
def test_a_checkpoint_that_needs_nothing_names_no_file_and_no_second_run_replaces_it(miniature, tmp_path, monkeypatch):
    rows, others = (
        media.write_rows(tmp_path / name, [media.row(f"{n}?") for n in range(4)]) for name in ("a.jsonl", "b.jsonl")
    )
    for name in MEDIA:
        monkeypatch.delenv(name)
    flags = SAVED | {"env": dict.fromkeys([*MEDIA, *recipes.MEDIA])}
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, rows, **flags).finish()
    checkpoint = run.output / "checkpoint-1"
    assert json.loads((checkpoint / "args.json").read_text())["external_plugins"] == []
    infer(tmp_path, rows, "--adapters", checkpoint, without_package=True)

    before = {path: path.read_bytes() for path in run.output.rglob("*") if path.is_file()}
    second = Trainer(tmp_path, miniature(FAMILY), FAMILY, others, **flags).fail()
    assert "holds checkpoint-1 of an earlier run" in second.log and "--resume" in second.log
    assert before == {path: path.read_bytes() for path in run.output.rglob("*") if path.is_file()}
