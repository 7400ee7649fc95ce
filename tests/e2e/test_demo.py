"""The demo, as a user gets it: installed outside the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from swift_omni_grpo.tools.demo.recipes import STEPS
from swift_omni_grpo.utils.processes import is_alive
from tests.support.eval_checks import assert_uses_audio_and_image
from tests.support.runs import LARGE, ROOT, read_lines, wait_for


def install_elsewhere(folder, source):
    """A new environment with the package from `source`. It borrows this one's dependencies, but not its checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", folder]
    subprocess.run([*uv, source], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = folder / "bin" / "omni-grpo"
    plugin = Path(subprocess.check_output([program, "plugin-path"], text=True, cwd=folder).strip())
    assert plugin.is_file() and site in plugin.parents
    return program


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy of what a build reads, so that no stale build/ folder gets in."""
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "swift_omni_grpo", folder / "swift_omni_grpo", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_demo_learns_from_a_wheel_with_no_ffmpeg(sources, tmp_path):
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "-o", tmp_path, sources], check=True)
    program = install_elsewhere(tmp_path / "env", next(tmp_path.glob("*.whl")))
    (tools := tmp_path / "tools").mkdir()
    for name in ("lscpu", "sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    result = subprocess.run(
        [program, "demo"], cwd=tmp_path, env=os.environ | {"PATH": str(tools)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "omni-grpo-demo" / "result.json").read_text())
    assert scores["accuracy_before"] <= 0.5 and scores["accuracy_after"] >= 0.9
    assert "random weights" in result.stdout and "INFO" not in result.stdout + result.stderr
    folder = tmp_path / "omni-grpo-demo"
    assert {"train.yaml", "rollout.yaml"} <= set(os.listdir(folder))
    assert "no problem found" in result.stdout and result.stdout.count("] step ") == STEPS
    means = assert_uses_audio_and_image(program, folder)
    assert list(means.values()) == [scores[f"accuracy_{name}"] for name in ("after", "muted", "blanked")]
    assert "skipped_step" not in [line["event"] for line in read_lines(folder / "run" / "omni_grpo" / "events.jsonl")]
    steps = [line for line in read_lines(folder / "run" / "logging.jsonl") if "grad_norm" in line]
    assert [line["omni/skipped_steps"] for line in steps] == [0] * STEPS  # so the guard was looking


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_it_learns_as_well_from_stale_samples(tmp_path):
    command = [sys.executable, "-m", "swift_omni_grpo", "demo", "--async-generate", "--output", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "result.json").read_text())["accuracy_after"] >= 0.9
    ages = [line["omni/staleness"] for line in read_lines(tmp_path / "run" / "logging.jsonl") if "grad_norm" in line]
    assert ages.count(1) > STEPS / 2 and "does not match the policy" not in result.stdout


@pytest.mark.exhaustive
def test_from_a_git_url_the_demo_starts_and_ctrl_c_stops_all_of_it(sources, tmp_path):
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (
        ["init", "-q"],
        ["add", "swift_omni_grpo", "*.toml", "setup.py", "README.md", "LICENSE"],
        ["commit", "-qm", "."],
    ):
        subprocess.run([*git, *step], check=True)
    program = install_elsewhere(tmp_path / "env", f"git+{sources.as_uri()}")
    command = [program, "demo", "--family", "qwen2_5_omni", "--output", "out"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as demo:
        try:
            log = tmp_path / "out" / "logs" / "rollout.log"
            wait_for(lambda: log.exists() and "Started server process" in log.read_text(), 300, "the server")
            started = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGINT)
        assert "interrupted" in demo.communicate(timeout=60)[1]
    assert demo.returncode == 130 and len(started) >= 4 and not any(map(is_alive, started))


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
def test_the_speech_demo_learns_to_hear_digits(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-m", "swift_omni_grpo", "demo-speech", "--output", tmp_path / "demo"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "demo" / "result.json").read_text())
    assert scores["accuracy_after"] > max(scores["accuracy_before"], 0.8) and scores["accuracy_muted"] < 0.2
    assert "no Qwen result" in result.stdout and f"{scores['accuracy_after']:.0%} after" in result.stdout


@pytest.mark.exhaustive
@LARGE
@pytest.mark.timeout(7200)  # without bf16 instructions, and beside other tests, it takes over an hour
def test_the_released_smolvlm_learns_to_see_arrows_without_an_alarm(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-m", "swift_omni_grpo"]
    demo = ["demo-vision", ROOT / "examples" / "smolvlm.yaml", "--output", tmp_path]
    result = subprocess.run([*command, *demo], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"^omni_label .* (\S+) to \+\S+$", result.stdout, re.M)[1]) > 0
    scores = json.loads((tmp_path / "logs" / "after.json").read_text())["scores"]["omni_label"]
    assert scores["whole"]["mean"] - scores["blanked"]["mean"] >= 0.3
    assert "drift" not in [line["event"] for line in read_lines(tmp_path / "run" / "omni_grpo" / "events.jsonl")]


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_tools_demo_learns_where_to_look(tmp_path):
    command = [sys.executable, "-m", "swift_omni_grpo", "demo-tools", "--output", tmp_path / "demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "demo" / "result.json").read_text())
    assert scores["accuracy_before"] <= 0.4 and scores["accuracy_after"] >= 0.9 and scores["accuracy_no_tools"] <= 0.4
