"""What `omni-grpo train` would start, where, and with what. Nothing is started."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from swift_omni_grpo import reward, train
from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.rewards import registry
from swift_omni_grpo.server.command_line import server_command
from swift_omni_grpo.tool_use import registry as tool_registry
from swift_omni_grpo.tools.launcher import notebook_functions, watch
from swift_omni_grpo.tools.launcher.plan import plan
from swift_omni_grpo.utils.recipe import Recipe, read_flags, store_recipe
from swift_omni_grpo.utils.upstream import PLUGIN_PATH
from tests.support.runs import ROOT

DEVICES = "OMNI_GRPO_SERVER_DEVICES"
SERVED = {"rlhf_type": "grpo", "model": "m", "use_vllm": True, "vllm_mode": "server", "vllm_server_host": "127.0.0.1"}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """An empty shell on a machine with four GPUs and the address 192.0.2.7."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n2\\n3\\n'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with (
        mock.patch.dict(os.environ, {"PATH": str(tmp_path)}, clear=True),
        mock.patch.dict(registry._rewards),
        mock.patch.object(registry, "_subscribers", []),
        mock.patch("psutil.net_if_addrs", lambda: {"eth0": [SimpleNamespace(address="192.0.2.7")]}),
    ):
        yield


@pytest.fixture
def planned(tmp_path):
    def make(env, *flags, **values):
        store_recipe({"ENV": env} | SERVED | values, path := tmp_path / "recipe.yaml")
        return plan(Recipe.load(path, flags))

    return make


def flags_of(command):
    return read_flags(command.words[next(i for i, word in enumerate(command.words) if word.startswith("--")) :])


def test_the_server_gets_the_model_the_template_and_vllms_keys_and_no_more(planned):
    env = {DEVICES: "cpu", "FPS": 1, "NPROC_PER_NODE": 2, "OMNI_GRPO_SERVER_FLAGS": "--max_turns 3 --system 'a b'"}
    values = {"system": "", "learning_rate": 1, "vllm_engine_kwargs": {"a": 1}, "external_plugins": "mine.py"}
    result = planned(env, "--vllm_server_port", "9", "--model", "n", vllm_enable_lora=True, lora_rank=48, **values)
    assert flags_of(result.server) == {
        "host": "127.0.0.1",
        "port": 9,
        "model": "n",
        "system": "a b",
        "max_turns": 3,
        "external_plugins": "mine.py",
        "vllm_engine_kwargs": '{"a": 1}',
        "vllm_enable_lora": True,
        "vllm_max_lora_rank": 64,
    }
    assert result.server.environ["FPS"] == "1" and result.server.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert "NPROC_PER_NODE" not in result.server.environ and result.trainer.environ["no_proxy"] == "127.0.0.1"
    assert flags_of(result.trainer)["external_plugins"] == [str(PLUGIN_PATH), "mine.py"]
    assert float(flags_of(result.trainer)["vllm_server_timeout"]) > 86400, "the supervisor's deadline applies"
    assert flags_of(result.doctor) == flags_of(result.trainer) | {"rows": 1000} and "FPS" not in os.environ


@pytest.mark.parametrize(
    ("env", "gpus", "ranks"),
    [
        ({DEVICES: 0}, "1,2,3", "3"),
        ({DEVICES: [2], "NPROC_PER_NODE": "gpu"}, "0,1,3", "3"),
        ({DEVICES: 0, "NPROC_PER_NODE": 2}, "1,2", "2"),
        ({DEVICES: 4, "CUDA_VISIBLE_DEVICES": "4,5,6"}, "5,6", "2"),
        ({DEVICES: 0, "CUDA_VISIBLE_DEVICES": 3}, "3", "1"),
    ],
)
def test_the_trainer_gets_the_gpus_that_the_server_leaves(planned, env, gpus, ranks):
    result = planned(env)
    assert (result.trainer.environ["CUDA_VISIBLE_DEVICES"], result.trainer.environ["NPROC_PER_NODE"]) == (gpus, ranks)
    assert result.server.environ["CUDA_VISIBLE_DEVICES"] == str(env[DEVICES]).strip("[]")
    assert result.trainer.words[1].endswith("ranks.py")


@pytest.mark.parametrize(
    ("host", "node", "serves"),
    [("127.0.0.1", 0, True), ("127.0.0.1", 1, False), ("192.0.2.7", 1, True), ("192.0.2.8", 0, False)],
)
def test_on_several_nodes_the_server_starts_only_where_it_belongs(planned, host, node, serves):
    result = planned({DEVICES: 3, "NNODES": 2, "NODE_RANK": node}, vllm_server_host=host)
    assert result.address == ((host, 8000) if serves else None)
    assert result.trainer.environ.get("CUDA_VISIBLE_DEVICES") == ("0,1,2" if serves else None)


def test_the_shell_can_turn_the_server_off(planned):
    os.environ[DEVICES] = ""
    assert planned({DEVICES: 0}).server is None


def test_a_megatron_recipe_goes_to_megatron_whose_last_node_serves(planned):
    env = {DEVICES: "cpu", "NNODES": 2, "NODE_RANK": 1}
    with mock.patch("importlib.util.find_spec", lambda name: None), pytest.raises(UpstreamError, match="mcore_bridge"):
        planned(env, micro_batch_size=1)
    with mock.patch("importlib.util.find_spec"):
        result = planned(env, micro_batch_size=1)
    assert result.trainer.words[2] == "megatron" and result.server


@pytest.mark.parametrize(
    ("env", "values", "message"),
    [
        ({DEVICES: "0,1"}, {}, "2 GPUs, but vllm_tensor_parallel_size times .* is 1"),
        ({DEVICES: "0,1,2,3"}, {"vllm_tensor_parallel_size": 4}, "leaves it 0.*omni-grpo serve"),
        ({DEVICES: 0, "NPROC_PER_NODE": 4}, {}, "needs 4 .* leaves it 3"),
        ({DEVICES: 0, "NPROC_PER_NODE": "two"}, {}, "NPROC_PER_NODE must be a whole number"),
        ({DEVICES: 7}, {}, "names GPU 7, but this machine has 0, 1, 2, 3"),
        ({DEVICES: "0-3"}, {}, "must list each GPU once"),
        ({DEVICES: 0, "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, {}, "both by number, or both by UUID"),
        ({DEVICES: "cpu"}, {"vllm_mode": "colocate"}, "uses no server"),
        ({DEVICES: "cpu"}, {"vllm_server_port": "http"}, "a host and a port number"),
        ({DEVICES: "cpu"}, {"vllm_server_host": ["::1", "::1"], "vllm_server_port": [1, 2]}, "2 servers"),
        ({DEVICES: "cpu", "OMNI_GRPO_SERVER_FLAGS": "'"}, {}, "must read like a command line"),
        ({"OMNI_GRPO_SERVER_DEVICE": 0}, {}, f"Did you mean {DEVICES}"),
        ({"FPS=2": None}, {}, "ENV cannot be set"),
        ({"TORCHELASTIC_RUN_ID": 1}, {}, "not under torchrun"),
    ],
)
def test_a_layout_that_cannot_work_is_explained(planned, env, values, message):
    with pytest.raises(ConfigError, match=message):
        planned(env, **values)


def test_serve_takes_the_server_out_of_a_training_recipe():
    recipe = str(ROOT / "examples" / "qwen3_omni_video_nodes.yaml")
    with pytest.raises(ConfigError, match="not an address of this machine"):
        server_command([recipe])
    command, url = server_command([recipe, "--vllm_server_host", "192.0.2.7", "--max_turns", "2"])
    flags = read_flags(command[4:])
    assert url == "http://192.0.2.7:8000" and (flags["vllm_tensor_parallel_size"], flags["max_turns"]) == (4, 2)
    assert "vllm_server_host" not in flags and "dataset" not in flags
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["FPS_MAX_FRAMES"]) == ("0,1,2,3", "32")


def test_overrides_beat_the_recipe_and_the_shell_and_none_removes(tmp_path):
    os.environ |= {"A": "shell", "B": "shell", "C": "shell"}
    recipe = {"rlhf_type": "grpo", "beta": 1, "seed": 1, "ENV": {"A": "recipe", "C": "recipe", "D": "recipe"}}
    with mock.patch.object(watch, "run_plan") as run_plan:
        train(recipe, doctor=False, beta=None, dataset=[tmp_path], ENV={"A": "override", "B": None})
    trainer = run_plan.call_args.args[0].trainer
    assert [trainer.environ.get(name) for name in "ABCD"] == ["override", None, "shell", "recipe"]
    assert Recipe.load(trainer.words[2]).values == {"rlhf_type": "grpo", "seed": 1, "dataset": [str(tmp_path)]}
    assert os.environ["A"] == os.environ["B"] == "shell" and recipe["beta"] == 1


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"model": "m"}, "no training recipe"),
        (SERVED | {"reward_funcs": [len]}, "give its name"),
        (SERVED | {"ENV": "FPS=2"}, "ENV must be a dict"),
        (SERVED | {"output_dir": "nvidia-smi/run"}, "Cannot write"),
    ],
)
def test_a_bad_call_is_explained(recipe, message):
    with pytest.raises(ConfigError, match=message):
        train(recipe)


def test_the_newest_definition_of_a_reward_reaches_another_process(tmp_path):
    for scale in (2, 3):
        reward(name="scaled")(lambda completion, scale=scale: scale * len(completion))
    assert notebook_functions.write_plugin(["omni_choice", "accuracy"], tmp_path) == []
    (plugin,) = notebook_functions.write_plugin(["omni_choice", "scaled"], tmp_path)
    ask = "\nfrom swift_omni_grpo.rewards import registry\nprint(registry.lookup('scaled').score(['ab'], {}))"
    assert subprocess.check_output([sys.executable, "-c", plugin.read_text() + ask], text=True, cwd=ROOT) == "[6.0]\n"


def test_a_tool_reaches_another_process(tmp_path, monkeypatch):
    def double(number: int):
        """Double a number."""
        return 2 * number

    monkeypatch.setitem(tool_registry.registered, "double", tool_registry.Tool.of(double))
    (plugin,) = notebook_functions.write_plugin([], tmp_path)
    ask = "\nfrom swift_omni_grpo.tool_use import registry\nprint(registry.registered['double'].function(4))"
    assert subprocess.check_output([sys.executable, "-c", plugin.read_text() + ask], text=True, cwd=ROOT) == "8\n"


def test_a_reward_that_cannot_be_sent_is_named(tmp_path):
    lock = threading.Lock()
    reward(name="locked")(lambda completion: float(lock.locked()))
    with pytest.raises(ConfigError, match=r"reward locked cannot be sent.*lock"):
        notebook_functions.write_plugin(["locked"], tmp_path)
