"""`omni-grpo selftest`, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from swift_omni_grpo.tools.selftest.checks import CHECKS
from tests.support.runs import PROBES

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1200)]


def selftest(folder, *flags, **env):
    command = [sys.executable, "-m", "swift_omni_grpo", "selftest", *flags]
    env = os.environ | env | {"TMPDIR": str(folder)}
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=False)
    left = [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]
    assert not left, left
    return done


def test_it_passes_and_leaves_nothing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    done = selftest(folder)
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.count("| pass ") == len(CHECKS) - 1, done.stdout + done.stderr
    assert "| not run | vLLM cannot sleep on a CPU |" in done.stdout and "ms-swift 4." in done.stdout
    assert not list(folder.glob("omni-grpo-selftest-*"))


def test_each_check_fails_when_its_fault_is_planted(tmp_path_factory):
    guards_off = {
        "OMNI_GRPO_WEIGHT_RECEIPTS": "false",
        "OMNI_GRPO_MAX_RECOVERIES": "0",
        "OMNI_GRPO_DRIFT_PATIENCE": "0",
    }
    plugin = Path(PROBES).with_name("selftest_faults.py")
    done = selftest(tmp_path_factory.mktemp("s"), "--json", "--plugin", plugin, **guards_off)
    result = json.loads(done.stdout)
    causes = [row["detail"] for row in result["checks"] if row["result"] == "fail"]
    expected = [
        "The gaps",
        "unnoticed",
        "The gaps",
        "unnoticed",
        "MAX_RECOVERIES",
        *["gradients differ"] * 2,
        *["The gaps"] * 2,
        "gradients differ",
    ]
    assert [part in cause for part, cause in zip(expected, causes, strict=True)] == [True] * 10, causes
    assert done.returncode == 1 and not result["ok"] and Path(result["logs"], "server", "selftest.log").exists()
