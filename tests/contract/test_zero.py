"""The gradient guard's reach into each of DeepSpeed's optimizers."""

import json
import math
import subprocess
import sys

import pytest


def test_every_optimizer_is_measured_rightly_and_can_skip_a_step(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.support.zero_probe", tmp_path / "out.json"], check=True, timeout=300)
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results) == 22
    for name, result in results.items():
        assert result["untouched"] and result["logged"] and result["moved on"] and not math.isfinite(result["bad"]), (
            name
        )
        assert 0 < result["next"] < 10, name  # nothing is left of the bad gradient, even where no new one came
        if name not in ("zero0-fp32", "zero0-fp16"):  # DeepSpeed reports no norm, or one that is still scaled
            assert result["ours"] == pytest.approx(result["theirs"], rel=1e-4), name
