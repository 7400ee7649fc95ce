"""The work around training: sources, a collapse, requeues, the memory estimate, and the speech page."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from safetensors.torch import load_file

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.miniature import build_miniature
from swift_omni_grpo.tools.report.stored_run import load
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child, swift_command
from tests.e2e.test_preemption import LAUNCHER, preempt
from tests.support import examples, media, published, sources
from tests.support.doctor import diagnose
from tests.support.megatron import MegatronTrainer
from tests.support.runs import COLOCATE, LARGE, MEDIA, PLUGIN, PROBES, ROOT, Trainer, wait_for

pytestmark = pytest.mark.exhaustive
QWEN2_5 = "qwen2_5_omni"
VARIED = "from swift_omni_grpo import reward\n@reward\ndef varied(completion):\n    return completion.count('A')\n"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def test_every_source_converts_and_trains(miniature, tmp_path):
    files, count = [], 0
    for build in sources.BUILDERS:
        (folder := tmp_path / build.__name__).mkdir()
        count += len(sources.convert(folder, *build(folder)).rows)
        files.append(folder / "out" / "rows.jsonl")
    (tmp_path / "root").mkdir()
    root = published.write_media(tmp_path / "root")
    for name in ("mmau", "mmar", "daily-omni", "tvgbench"):
        count += len(sources.convert(root / name, media.write_rows(root / "in.json", published.SAMPLES[name])).rows)
        files.append(root / name / "out" / "rows.jsonl")
    flags = {"reward_funcs": ["spread", "omni_auto"], "per_device_train_batch_size": 2 * count, "max_steps": 1}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, files, **COLOCATE | flags).finish()
    run.assert_on_policy([1])
    assert run.column("omni/replaced_groups") == run.column("omni/reward_failures") == [0]
    assert run.column("omni/entropy") == [pytest.approx(1.6, abs=0.2)], "five tokens are about as likely"


def test_a_run_warns_of_a_collapse_while_one_group_still_differs(miniature, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("Which?", str(number)) for number in range(8)])
    (rewards := tmp_path / "rewards.py").write_text(
        "import itertools\nfrom swift_omni_grpo import reward\ncalls = itertools.count()\n"
        "@reward\ndef mostly_tied(completion, solution):\n    return next(calls) % 2 if solution == '0' else 0\n"
    )
    flags = COLOCATE | {"external_plugins": [PLUGIN, PROBES, str(rewards)], "reward_funcs": ["mostly_tied"]}
    flags |= {"max_steps": 12, "per_device_train_batch_size": 16}
    run = Trainer(tmp_path, miniature(QWEN2_5), QWEN2_5, rows, **flags).finish()
    (warning,) = [event for event in run.events("warning") if event["kind"] == "collapse"]
    assert warning["step"] == 9 and "88% of the groups" in warning["message"] and "Entropy is" in warning["message"]


def questions(run):
    """By step. A rollout that a pre-emption cut short is made again, and the last counts."""
    return {one["step"]: [prompt[0] for prompt in one["prompts"][::2]] for one in run.rewarded()}


def requeue(run, steps):
    for step in steps:
        run.pause_after_rollout(step)
        with run.paused():
            preempt(run)
        assert run.exit_code() == 143, run.log[-4000:]
        run.start()
    return run.finish()


def test_a_job_that_is_pre_empted_twice_skips_and_repeats_no_row(miniature, tmp_path, monkeypatch):
    """Three epochs of four steps. A rollout serves two steps, and each pre-emption falls between them."""
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"Which of {number}?") for number in range(8)])
    (tmp_path / "bin").mkdir()
    for name, text in (("srun", 'exec "$@"'), ("scontrol", f'echo "$@" >> {tmp_path}/requeued')):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}/bin:{PATH}", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_ID": "7"}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    flags = {"max_steps": 12, "steps_per_generation": 2, "save_strategy": "steps", "save_steps": 100}
    plain = Trainer(tmp_path / "plain", miniature(QWEN2_5), QWEN2_5, rows, **flags).finish()
    script = ["bash", str(ROOT / "examples" / "slurm.sbatch"), "--no-doctor"]
    with Trainer(tmp_path / "job", miniature(QWEN2_5), QWEN2_5, rows, command=script, **flags) as run:
        requeue(run, [3, 7])
        assert (tmp_path / "requeued").read_text() == "requeue 7\n" * 2
        assert [step["step"] for step in load(run.output).train] == list(range(1, 13))
        ours, theirs = questions(run), questions(plain)
        assert ours == theirs | {4: theirs[3], 8: theirs[7]}, "these sample again the rows of which they have half"
        run.start()
        assert "The run has finished at" in run.finish().log and questions(run) == ours


def test_so_does_one_under_megatron(miniature, tmp_path):
    family = "qwen3_omni_moe"
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"Which of {number}?") for number in range(6)])
    flags = COLOCATE | {"train_iters": 6, "command": [*LAUNCHER, "--resume"]}
    with MegatronTrainer(tmp_path, miniature(family), family, rows, **flags) as run:
        asked = questions(requeue(run, [4]))
    assert run.step_numbers == list(range(1, 7))
    assert [len({row for step in epoch for row in asked[step]}) for epoch in ((1, 2, 3), (4, 5, 6))] == [6, 6]


@LARGE
@pytest.mark.parametrize(("width", "layers", "tuning"), [(768, 6, {"beta": 0.01}), (1280, 8, {})])
def test_the_memory_estimate_is_within_a_quarter_of_a_run(width, layers, tuning, tmp_path):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    shape |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 64)
    build_miniature(QWEN2_5, tmp_path / "model", text_config=shape)
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"{number}" * 100) for number in range(4)])
    peak = tmp_path / "peak.py"
    peak.write_text("import atexit, shutil\natexit.register(shutil.copyfile, '/proc/self/status', 'status')\n")
    flags = tuning | {"max_length": 128, "max_steps": 2, "gradient_checkpointing": True, "max_completion_length": 2}
    flags |= {"external_plugins": [PLUGIN, PROBES, str(peak)], "command": LAUNCHER}
    Trainer(tmp_path, tmp_path / "model", QWEN2_5, rows, **flags).finish()
    measured = int(re.search(r"VmHWM:\s+(\d+)", (tmp_path / "status").read_text())[1]) * 1024 / 1e9
    said = diagnose(tmp_path / "trainer.yaml", "--external_plugins", PLUGIN, "--reward_funcs", "omni_choice").memory
    print(measured, said)
    assert float(said.partition(" GB of host memory")[0]) == pytest.approx(measured, rel=0.25)


@pytest.mark.timeout(1200)
def test_the_speech_page_and_a_merged_model_that_is_served_elsewhere(miniature, tmp_path):
    (parquet,) = sources.parquet(tmp_path)
    for name in ("train", "test"):
        shutil.copy(parquet, tmp_path / f"{name}.parquet")
    written, (env, flags) = examples.load("qwen2_5_omni_speech").values, examples.shrunk("qwen2_5_omni_speech")
    shutil.copytree(miniature(QWEN2_5), tmp_path / written["model"])
    recipe = recipes.trainer(Path(written["model"]), QWEN2_5, *written["dataset"], written["output_dir"], free_port())
    recipe |= flags | COLOCATE | {"ENV": recipe["ENV"] | env | MEDIA, "reward_funcs": ["varied"], "learning_rate": 1e-2}
    (rewards := tmp_path / "rewards.py").write_text(VARIED)  # a miniature transcribes nothing
    recipe["external_plugins"].append(str(rewards))
    (tmp_path / "examples").mkdir()
    recipes.write(tmp_path / "examples" / "qwen2_5_omni_speech.yaml", recipe)
    (commands,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "speech.md").read_text(), re.S)
    env = os.environ | {"PATH": PATH}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
    print(done.stdout[-2500:])
    assert done.returncode == 0, done.stderr[-5000:]
    said = done.stdout.partition("\nA: ")[2]
    assert re.search(r"^wer .* to [-+]", said, re.M) and "Paired over 4 rows" in said and "s (2)" in said
    base, merged = (load_file(tmp_path / name / "model.safetensors") for name in (written["model"], "merged"))
    assert any(not base[name].equal(merged[name]) for name in base)
    args = json.loads((tmp_path / "merged" / "args.json").read_text())
    assert str(rewards) in args["omni_grpo_trained_with"] and not list(tmp_path.glob("merged/**/rewards.py"))

    # Without the base model and the reward's file.
    rewards.unlink()
    shutil.rmtree(tmp_path / "Qwen")
    port, log = free_port(), tmp_path / "deploy.log"
    serve = swift_command("deploy", "--model", "merged", "--host", "127.0.0.1", "--port", port)
    with Child(serve, log=log, cwd=tmp_path) as server:
        wait_for(lambda: port in server.listening_ports() or server.process.poll() is not None, 300, "the server")
        request = {"model": "merged", "max_tokens": 2, **media.row("<audio>?", audios=[str(tmp_path / "0.wav")])}
        reply = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request, timeout=60).json()
    assert reply["usage"]["completion_tokens"] > 0 and "media settings from" in log.read_text()


@pytest.mark.timeout(1200)
def test_the_page_on_images(miniature, tmp_path):
    for seed, (split, label, _) in enumerate(itertools.product(("train", "test"), "AB", range(2))):
        (folder := tmp_path / "photos" / split / label).mkdir(parents=True, exist_ok=True)
        media.picture(folder / f"{seed}.png", 40, 60, seed)
    written = examples.load("smolvlm")
    shutil.copytree(miniature("smolvlm"), tmp_path / written.values["model"])
    recipe = written.values | recipes.on_this_cpu(free_port()) | {"max_steps": 2, "max_completion_length": 1}
    (tmp_path / "examples").mkdir()
    recipes.write(tmp_path / "examples" / "smolvlm.yaml", recipe)
    commands = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "images.md").read_text(), re.S)[1]
    commands = commands.replace("512", "64")
    env = os.environ | {"PATH": PATH}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "Paired over 4 rows" in done.stdout and done.stdout.count("on   shared prefix") == 2
    assert json.loads((tmp_path / "after.json").read_text())["scores"]["omni_label"].keys() == {"whole", "blanked"}
    assert "chunked log-probs" in (tmp_path / "output" / "smolvlm" / "report.html").read_text()
