"""Which values count as keys, and that our own commands neither show nor store them."""

import json
import sys

import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.rewards.guard import GuardedBatch
from swift_omni_grpo.server.from_recipe import local_server
from swift_omni_grpo.tools.doctor.findings import Diagnosis, error
from swift_omni_grpo.tools.launcher import watch
from swift_omni_grpo.tools.launcher.plan import Command, LaunchPlan
from swift_omni_grpo.tools.launcher.train import train
from swift_omni_grpo.utils import secrets
from swift_omni_grpo.utils.recipe import Recipe, read_flags, read_recipe
from swift_omni_grpo.utils.secrets import redact, remember, without_secrets

KEY = "s3same"
ROUTES = [
    {"api_key": KEY},
    {"swanlab_token": KEY},
    {"hub-token": KEY},
    {"ENV": {"OMNI_GRPO_JUDGE_API_KEY": KEY}},
    {"ENV": {"HF_TOKEN": KEY}},
    {"ENV": {"AWS_SECRET_ACCESS_KEY": KEY}},
    {"ENV": {"OMNI_GRPO_JUDGE_URL": f"https://me:{KEY}@127.0.0.1:1/v1"}},
    {"ENV": {"OMNI_GRPO_JUDGE_URL": f"https://{KEY}@127.0.0.1/v1"}},
    {"ENV": {"OMNI_GRPO_JUDGE_URL": f"https://127.0.0.1/v1?api-version=2&api-key={KEY}"}},
    {"ENV": {"OMNI_GRPO_SERVER_FLAGS": f"--max_turns 2 --api_key {KEY}"}},
    {"ENV": {"OMNI_GRPO_SERVER_FLAGS": f"--api-key='{KEY}'"}},
    {"ENV": {"OMNI_GRPO_SERVER_FLAGS": f"""--model_kwargs '{{"omni_grpo_api_key": "{KEY}"}}'"""}},
    {"model_kwargs": {"Omni_Grpo_Api_Key": KEY}},
    {"model_kwargs": json.dumps({"openai_key": KEY})},
    {"model_kwargs": f"{{'wandb_api_key': '{KEY}'}}"},
    {"vllm_engine_kwargs": {"hf_token": KEY}},
    {"vllm_server_base_url": [f"http://omni:{KEY}@127.0.0.1:1"]},
]


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


@pytest.mark.parametrize("values", ROUTES, ids=str)
def test_a_key_is_masked_and_left_out_by_every_route(values):
    assert KEY not in str(without_secrets(values)) and "***" not in str(without_secrets(values))
    remember(values)
    assert KEY not in redact(str(values))


def test_what_only_looks_like_a_key_is_kept():
    values = {
        "ENV": {"VIDEO_MAX_TOKEN_NUM": 1024, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "EOS_TOKEN": "<|end|>"},
        "model_kwargs": {"omni_grpo_judge_max_tokens": 4096, "omni_grpo_judge_url": "http://127.0.0.1:1/@cf/v1?v=2"},
        "columns": {"password": "solution"},
        "system": "Open http://me:word@127.0.0.1 with the password: blue",
        "chat_template_kwargs": {"pad_token": "<pad>", "answer_key": "solution"},
        "response_prefix": '{"password": "blue"}',
        "ssl_keyfile": "server.pem",
    }
    remember(values)
    assert without_secrets(values) == values and redact(str(values)) == str(values)
    assert without_secrets({"model_kwargs": '{"fps": 2, "hf_token": "x"}'}) == {"model_kwargs": {"fps": 2}}


def test_keys_of_the_shell_and_the_command_line_are_known(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", 'long/"key"\n')
    monkeypatch.setattr(sys, "argv", ["rollout.py", "--api_key", "two words", "--port", "8000"])
    assert redact(r"long\/\"key\" long%2F%22key%22 two words 8000") == "*** *** *** 8000"


def test_the_changed_settings_show_no_key():
    settings = Settings(judge_url=f"http://me:{KEY}@127.0.0.1", server_flags=f"--api_key {KEY}")
    assert KEY not in f"{settings} {settings.changed()}"
    assert Settings(judge_url="http://127.0.0.1").changed()["OMNI_GRPO_JUDGE_URL"] == "http://127.0.0.1"


def test_errors_about_a_recipe_show_no_key(tmp_path):
    (path := tmp_path / "r.yaml").write_text(f"api_key: {KEY}: x")
    with pytest.raises(ConfigError, match="line 1") as refusal:
        read_recipe(path)
    assert KEY not in str(refusal.value)
    values = {"vllm_mode": "server", "vllm_server_host": "127.0.0.1"}
    with pytest.raises(ConfigError, match=r"not \"--api_key \*\*\* '\""):
        local_server(Recipe(path, (), values, {"OMNI_GRPO_SERVER_FLAGS": f"--api_key {KEY} '"}))


def test_findings_and_the_failures_of_rewards_show_no_key():
    def leaky(completions):
        raise ValueError(f"Refused {KEY}")

    read_flags(["--hub_token", KEY])
    diagnosis, batch = Diagnosis("r.yaml", [error("x", f"Refused {KEY}")]), GuardedBatch([leaky], 5)
    batch.score(0, ["a"])
    shown = f"{diagnosis.render()} {diagnosis.to_json()} {batch.failures}"
    assert KEY not in shown and "Refused ***" in shown


def test_train_hands_keys_to_its_run_and_stores_none(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "run_plan", lambda plan, *_: plan)
    recipe = {"rlhf_type": "grpo", "output_dir": tmp_path, "model_kwargs": {"fps": 2, "hf_token": f"{KEY}-1"}}
    plan = train(recipe, doctor=False, logs=tmp_path, ENV={"OMNI_GRPO_JUDGE_API_KEY": f"{KEY}-2", "FPS": 1})
    assert KEY not in (tmp_path / "recipe.yaml").read_text()
    seen = Recipe.load(plan.trainer.words[2], plan.trainer.words[3:])
    assert json.loads(seen.values["model_kwargs"]) == recipe["model_kwargs"] and seen.env == {"FPS": "1"}
    assert plan.trainer.environ["OMNI_GRPO_JUDGE_API_KEY"] == f"{KEY}-2"


@pytest.mark.parametrize(
    ("host", "environ", "given", "made"),
    [
        ("node", {}, None, True),
        ("node", {"NNODES": "2"}, None, False),
        ("node", {}, "k", False),
        ("::1", {}, None, False),
    ],
)
def test_a_run_on_one_node_makes_up_the_key_that_its_server_needs(host, environ, given, made):
    command = Command([], environ)
    assert bool(watch._own_key(LaunchPlan(command, command, Settings(api_key=given), command, (host, 1)))) == made
