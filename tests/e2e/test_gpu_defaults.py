"""On GPUs vLLM defaults to async scheduling and to its second model runner. Here a CPU is made to run both."""

import json
from pathlib import Path

import pytest

from tests.support import media
from tests.support.families import rows_for
from tests.support.runs import (
    COLOCATE,
    LORA,
    ONE_PASS_OVER_ALL_KINDS,
    PLUGIN,
    PROBES,
    PROCESSES_AS_ON_A_GPU,
    SECOND_RUNNER,
    Server,
    Trainer,
    slow,
)

DEFAULTS = str(Path(PROBES).with_name("gpu_defaults.py"))
BOTH = {"second runner": bool(SECOND_RUNNER), "async": True}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        slow("qwen3_omni_moe", {}),
        slow("qwen2_5_omni", LORA),
        ("smolvlm", LORA | {"vllm_enable_lora": True}),
        slow("qwen2_audio", {}),
    ],
)
def test_a_colocated_engine_samples_from_the_policy(family, flags, miniature, all_kinds, tmp_path):
    if "omni" in family:
        rows, flags = all_kinds, COLOCATE | ONE_PASS_OVER_ALL_KINDS | flags
    else:
        rows = media.write_rows(tmp_path / "rows.jsonl", rows_for(family, tmp_path))
        flags = COLOCATE | {"vllm_engine_kwargs": None, "per_device_train_batch_size": 4} | flags
    flags |= {"external_plugins": [PROBES, PLUGIN, DEFAULTS], "max_steps": 2, "max_completion_length": 3}
    Trainer(tmp_path, miniature(family), family, rows, env=SECOND_RUNNER, **flags).finish().assert_on_policy([1, 2])
    assert json.loads((tmp_path / "engine.json").read_text()) == BOTH


@pytest.mark.exhaustive
def test_so_does_a_server(miniature, videos, tmp_path):
    family, env = "qwen3_omni_moe", SECOND_RUNNER | PROCESSES_AS_ON_A_GPU
    flags = {"external_plugins": [PLUGIN, DEFAULTS], "engine": {"worker_cls": "gpu_defaults.Worker"}}
    with Server(tmp_path, miniature(family), family, env=env, **flags) as server:
        Trainer.on(server, tmp_path, videos).finish().assert_on_policy([1, 2, 3])
    assert json.loads((tmp_path / "engine.json").read_text()) == BOTH
