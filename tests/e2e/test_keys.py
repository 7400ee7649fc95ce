"""Real runs that get keys by every route, and whose judge runs out of quota. No file or output may hold a key."""

import json
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.recipe import read_recipe
from tests.support import media
from tests.support.megatron import MegatronTrainer
from tests.support.runs import COLOCATE, PLUGIN, PROBES, Trainer

FAMILY, KEY = "qwen2_5_omni", "s3same"
LAUNCHER = [sys.executable, "-m", "swift_omni_grpo", "train"]
ANSWERS = "from swift_omni_grpo.rewards import judge\njudge._only_answer = lambda text: 'a dog'\n"


@pytest.fixture
def judge():
    """It grades `quota` requests, and then repeats the key in its refusal."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.keys.append(key := self.headers["Authorization"])
            spent = len(server.keys) > server.quota
            self.send_response(429 if spent else 200)
            self.end_headers()
            reply = {"insufficient_quota": key} if spent else {"choices": [{"message": {"content": "Score: 4"}}]}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.url = [], f"http://127.0.0.1:{server.server_port}/v1?key={KEY}-url"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def rows(tmp_path):
    return media.write_rows(tmp_path / "rows.jsonl", [media.row(f"Which {n}?") | {"solution": "x"} for n in range(8)])


def flags_of(tmp_path, plugins):
    (answers := tmp_path / "answers.py").write_text(ANSWERS)  # a miniature may say nothing
    return {
        "external_plugins": [*plugins, str(answers)],
        "reward_funcs": ["spread", "omni_judge"],
        "hub_token": f"{KEY}-hub",
        "report_to": "tensorboard",
    }


def holders(folder):
    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    return [path for path in folder.rglob("*") if path.is_file() and KEY.encode() in content(path)]


def assert_saved_and_ended(run, judge, key):
    assert set(judge.keys) == {f"Bearer {key}"} and len(run.steps) == 1, run.log[-4000:]
    assert "insufficient_quota" in run.log and "Bearer ***" in run.log and "Resume with" in run.log
    assert run.events("gave_up")[0]["checkpoint"] == str(run.output / "checkpoint-1")
    assert (run.output / "checkpoint-1" / "args.json").exists() and list(run.output.rglob("events.out.*"))
    assert holders(run.output) == []


def test_plain_swift_rlhf(miniature, rows, judge, tmp_path):
    judge.quota = 4
    env = {"OMNI_GRPO_JUDGE_URL": judge.url, "WANDB_API_KEY": f"{KEY}-wandb"}
    flags = flags_of(tmp_path, [PROBES, PLUGIN]) | {"model_kwargs": {"Omni_Grpo_Judge_Api_Key": f"{KEY}-1", "fps": 2}}
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, rows, env=env, **flags).fail()
    assert_saved_and_ended(run, judge, f"{KEY}-1")
    # ms-swift prints its command line in a process that loads no plugin.
    assert [line[:7] for line in run.log.splitlines() if KEY in line] == ["run sh:"]
    stored = json.loads((run.output / "args.json").read_text())
    assert stored["model_kwargs"] == read_recipe(run.output / "trainer.yaml")["model_kwargs"] == {"fps": 2}


@pytest.mark.exhaustive
def test_omni_grpo_train_with_its_doctor_a_server_and_two_ranks_of_which_one_is_refused(
    miniature, rows, judge, tmp_path
):
    judge.quota = 15
    served = recipes.with_server({"ENV": {}}, free_port(), free_port())
    env = served.pop("ENV") | {"OMNI_GRPO_JUDGE_URL": judge.url, "OMNI_GRPO_JUDGE_API_KEY": f"{KEY}-placeholder"}
    env["OMNI_GRPO_SERVER_FLAGS"] = f"--api_key {KEY}-server"
    flags = flags_of(tmp_path, [PROBES, PLUGIN]) | served | {"model_kwargs": {"omni_grpo_api_key": f"{KEY}-server"}}
    command = ["env", f"OMNI_GRPO_JUDGE_API_KEY={KEY}-shell", *LAUNCHER]
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, rows, env=env, ranks=2, command=command, **flags).fail()
    assert_saved_and_ended(run, judge, f"{KEY}-shell")
    assert KEY not in run.log and {"train.log", "rollout.log"} <= {path.name for path in run.output.rglob("*.log")}


@pytest.mark.exhaustive
@pytest.mark.parametrize("trainer", [Trainer, MegatronTrainer])
def test_a_judge_that_gives_out_in_an_evaluation(trainer, miniature, rows, judge, tmp_path):
    judge.quota, family = 4, "qwen3_omni_moe"
    flags = flags_of(tmp_path, [PROBES, PLUGIN]) | {"model_kwargs": {"omni_grpo_judge_api_key": f"{KEY}-1"}}
    flags |= {"val_dataset": [str(rows)], "eval_steps": 1}
    if trainer is Trainer:
        flags |= {"eval_strategy": "steps", "per_device_eval_batch_size": 4}
    else:
        pytest.importorskip("megatron")
        flags |= COLOCATE
    run = trainer(tmp_path, miniature(family), family, rows, env={"OMNI_GRPO_JUDGE_URL": judge.url}, **flags).fail()
    assert_saved_and_ended(run, judge, f"{KEY}-1")
    assert [line[:7] for line in run.log.splitlines() if KEY in line] == ["run sh:"]
