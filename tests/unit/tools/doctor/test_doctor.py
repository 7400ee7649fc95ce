"""The doctor's checks that need no ms-swift, and its handling of its child."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from typer.testing import CliRunner

from swift_omni_grpo import doctor
from swift_omni_grpo.cli import app
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor import diagnose as examine
from swift_omni_grpo.tools.doctor import environment
from swift_omni_grpo.tools.doctor.machine import Processes, check_trainer
from swift_omni_grpo.tools.doctor.parallelism import check_heads
from swift_omni_grpo.tools.doctor.spelling import check_spelling, command_of
from swift_omni_grpo.utils.processes import Child
from swift_omni_grpo.utils.recipe import Recipe, as_flags, read_flags
from tests.support.doctor import pretend_installed, summary


@pytest.fixture
def recipe(tmp_path):
    def write(content, name="recipe.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def test_flags_are_laid_over_a_recipe(recipe):
    path = recipe("ENV: {FPS: 2, A: true}\nlora-rank: 8\ndataset: [a]\nbeta: 0.1\n")
    loaded = Recipe.load(path, ["--lora_rank=16", "--dataset", "b", "c", "--use-vllm", "--system", "007"])
    assert loaded.values == {"lora_rank": 16, "dataset": ["b", "c"], "beta": 0.1, "use_vllm": True, "system": "007"}
    assert loaded.env == {"FPS": "2", "A": "True"}
    with pytest.raises(ConfigError, match="follows no flag"):
        Recipe.load(path, ["other.yaml"])


WORDS = st.text().filter(lambda word: not word.startswith("--") and word.lower() not in ("true", "false"))


@given(st.lists(WORDS, min_size=1, max_size=3))
def test_a_flag_reaches_ms_swift_as_it_was_typed(words):
    assert as_flags(read_flags(["--key", *words])) == ["--key", *words]


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("model: m\nport: 8000", "swift rollout"),
        ("rlhf_type: ppo", "swift rlhf"),
        ("rlhf_type: grpo\nmicro_batch_size: 1", "megatron rlhf"),
        ("rlhf_type: grpo\nper_device_train_batch_size: 1\nglobal_batch_size: 8", "swift rlhf"),
    ],
)
def test_the_keys_tell_the_command(recipe, text, command):
    assert command_of(Recipe.load(recipe(text))) == command


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "beta: 0\nbeta: 1", "beta is given more than once"),
        ("a.json", '{"ENV": {"NNODES": 1,\t"NNODES": 2}}', "NNODES is given more than once"),
        ("a.yaml", "ENV:\nFPS: 2", "Indent it under `ENV:`"),
        ("a.yaml", "ENV: {USE_AUDIO_IN_VIDEOS: true}", "Did you mean USE_AUDIO_IN_VIDEO?"),
        ("a.yaml", "ENV: {fps: 1}", "Did you mean FPS?"),
        ("a.yaml", "ENV: {FPS_MAX_FRAMES: 64}", "unset FPS_MAX_FRAMES"),
        ("a.yaml", "ENV:\n  ROOT_IMAGE_DIR:", "the text 'None'"),
    ],
)
def test_a_mistake_in_the_text(recipe, name, text, words):
    (finding,) = check_spelling(Recipe.load(recipe(text, name)))
    assert words in str(finding)


@pytest.mark.parametrize(
    ("content", "words"),
    [("a: [", "syntax error"), ("", "must hold"), ("a: 1".encode("utf-16"), "not UTF-8"), ("a: 2024-13-01", "month")],
)
def test_an_unreadable_recipe_is_a_finding_in_the_json(recipe, content, words):
    result = CliRunner().invoke(app, ["doctor", str(recipe(content)), "--beta", "0", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["format"], report["ok"]) == (1, 1, False)
    assert [set(finding) for finding in report["findings"]] == [{"level", "code", "message", "remedy"}]
    assert words in report["findings"][0]["message"]


def test_our_own_stack_passes_despite_its_overridden_torch():
    assert list(environment.check_packages()) == []


def test_ms_swift_3_is_named_without_importing_it(recipe, tmp_path, monkeypatch):
    """The stack of ms-swift #6882."""
    pretend_installed(monkeypatch, tmp_path, "ms-swift", "3.11.0")
    found = doctor(recipe("rlhf_type: grpo\ntrain_type: lora"))
    assert summary(found) == ["error bad-version", "error old-spelling", "note skipped", "warning untested-version"]


def test_the_released_qwen3_omni_cannot_be_split_over_eight_gpus():
    text = {"num_attention_heads": 32, "num_key_value_heads": 4}
    towers = {"audio_config": {"encoder_attention_heads": 20}, "vision_config": {"num_heads": 16}}
    config = {"thinker_config": {"text_config": text, **towers}}
    (finding,) = check_heads(config, "TP", 8, ("vision", "audio"))
    assert str(finding).startswith("TP 8 cannot split the model's 20 audio heads. Use one of 1, 2, 4,")
    assert not list(check_heads(config, "TP", 8, ("vision",)))


@pytest.mark.parametrize(
    ("torch", "driver", "toolkit", "levels"),
    [
        ("12.8", "12.2", "12.4", []),
        ("12.8", "13.0", None, []),
        (None, None, None, []),
        ("13.0", "12.8", "12.8", ["error", "warning"]),
        (None, "12.8", None, ["error"]),
    ],
)
def test_cuda_against_torchs_build(torch, driver, toolkit, levels):
    found = environment.check_cuda(torch, driver and Version(driver), toolkit and Version(toolkit))
    assert [finding.level for finding in found] == levels


def test_the_toolkit_is_the_one_in_cuda_home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'")
    (tmp_path / "bin" / "nvcc").chmod(0o700)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert environment.toolkit_cuda() == Version("11.8")


def test_processes_against_gpus():
    assert Processes.of({"NPROC_PER_NODE": "gpu", "NNODES": "2:4"}, 8) == Processes(8, 16)
    assert Processes.of({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, 8) == Processes(2, 4)
    cases = [(8, 8, "deepspeed"), (2, 8, None), (2, 8, "deepspeed"), (3, 8, None), (8, 4, None)]
    assert [len(list(check_trainer(*case))) for case in cases] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("code", "words"),
    [("print('libfoo is missing'); exit(3)", "exit code 3"), ("import time; time.sleep(60)", "made no progress")],
)
def test_a_child_that_dies_or_hangs_is_a_finding(recipe, monkeypatch, code, words):
    monkeypatch.setattr(examine, "Child", lambda _, **options: Child([sys.executable, "-c", code], **options))
    monkeypatch.setattr(examine, "_SILENCE", 60 if "exit" in code else 0.3)
    before = dict(os.environ)
    found = doctor(recipe("ENV: {FPS: 3}\nmodel: m"))
    assert summary(found) == ["error doctor-stopped"] and words in found.render()
    assert dict(os.environ) == before
