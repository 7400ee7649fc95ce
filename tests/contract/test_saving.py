"""A merged or a converted model holds what it needs to load elsewhere."""

import json
from types import SimpleNamespace
from unittest import mock

from swift_omni_grpo.media import settings as stored
from swift_omni_grpo.utils.portability import LOADER
from swift_omni_grpo.utils.upstream import resolve
from tests.support.runs import PLUGIN


def test_the_merge_of_an_earlier_releases_checkpoint_names_none_of_its_runs_files(tmp_path):
    from swift_omni_grpo.patches.saving import portable_merge

    (checkpoint := tmp_path / "checkpoint").mkdir()
    (merged := tmp_path / "merged").mkdir()
    (checkpoint / "args.json").write_text(json.dumps({"external_plugins": [PLUGIN], "template": "qwen2_5_omni"}))
    stored.save({"FPS": 4.0}, checkpoint)
    portable_merge(None)
    save = resolve("swift.pipelines.export.merge_lora:save_checkpoint")
    save(None, mock.Mock(), str(merged), model_dirs=[str(checkpoint)], additional_saved_files=[stored.FILE])
    assert PLUGIN not in json.loads((merged / "args.json").read_text())["external_plugins"]
    assert (merged / LOADER).exists()


def test_a_conversion_carries_the_media_settings_over(tmp_path):
    from swift_omni_grpo.patches.saving import portable_conversion

    (converted := tmp_path / "converted").mkdir()
    stored.save({"FPS": 4.0}, tmp_path)
    pipeline = SimpleNamespace(args=SimpleNamespace(ckpt_dir=tmp_path, output_dir=converted))
    portable_conversion.function.__wrapped__(lambda _: None, pipeline)  # applied, it would wrap every later pipeline
    assert stored.load(converted) == {"FPS": 4.0}
