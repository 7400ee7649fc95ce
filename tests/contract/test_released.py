"""What the first release offered still stands. released.json was written from that release, and only ever grows."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from swift_omni_grpo import Settings, errors
from swift_omni_grpo.cli import app
from tests.support.runs import ROOT

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize(("name", "parameters"), RELEASED["callables"].items())
def test_a_call_that_worked_still_binds(name, parameters):
    now = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    # A new option that only a keyword reaches may stand before **overrides.
    now = [p for p in now if not (p.kind is p.KEYWORD_ONLY and p.default is not p.empty and p.name not in parameters)]
    now, then = [f"{p.name}{'' if p.default is p.empty else '='}" for p in now], parameters.split()
    assert now[: len(then)] == then and all(added.endswith("=") for added in now[len(then) :])


def test_each_error_is_still_caught_by_what_caught_it():
    for name, base in RELEASED["errors"].items():
        assert issubclass(getattr(errors, name), getattr(errors, base, Exception))


def test_each_setting_keeps_its_default():
    assert {name: Settings.model_fields[name].default for name in RELEASED["settings"]} == RELEASED["settings"]


def test_each_command_keeps_its_arguments():
    commands = typer.main.get_command(app).commands
    for name, words in RELEASED["commands"].items():
        assert set(words.split()) <= {word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)}


def test_each_metric_and_route_keeps_its_name():
    """tests/e2e reads their values from real runs."""
    source = "".join(path.read_text() for path in (ROOT / "swift_omni_grpo").rglob("*.py"))
    assert set(RELEASED["metrics_and_routes"]) <= set(re.findall(r'(?<=")/?omni/[a-z_]+', source))


@pytest.mark.parametrize("path", ["plugins/omni_grpo.py", "swift_omni_grpo/plugins/omni_grpo.py"])
def test_either_plugin_file_installs_the_trainer(path):
    from swift.trainers import TrainerFactory
    from swift.utils import import_external_file

    from swift_omni_grpo import OmniGRPOTrainer, install

    assert import_external_file(str(ROOT / path)).install is install
    assert pkgutil.resolve_name(TrainerFactory.TRAINER_MAPPING["grpo"]) is OmniGRPOTrainer


def test_the_notebooks_recipe(tmp_path):
    from swift_omni_grpo import miniature_recipe

    recipe = miniature_recipe(tmp_path)
    assert all(Path(name).exists() for name in (recipe["model"], *recipe["dataset"], *recipe["external_plugins"]))
