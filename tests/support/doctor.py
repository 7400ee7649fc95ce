"""Recipes and environments for the doctor's tests."""

import os
from unittest import mock

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.doctor.environment import check_packages
from swift_omni_grpo.tools.doctor.findings import Diagnosis
from swift_omni_grpo.tools.doctor.spelling import check_spelling
from swift_omni_grpo.utils.recipe import Recipe
from tests.support.runs import MEDIA


def write_recipe(folder, model, family, dataset, env=None, **changes):
    """Write a valid recipe for eight rows, with `changes`. A key set to ... is left out."""
    recipe = recipes.trainer(model, family, dataset, folder / "run", 29500)
    recipe |= {"per_device_train_batch_size": 8, "max_completion_length": 6} | changes
    recipe["ENV"] = recipe["ENV"] | MEDIA | (env or {})
    for block in (recipe, recipe["ENV"]):
        for key in [key for key, value in block.items() if value is ...]:
            del block[key]
    return recipes.write(folder / "recipe.yaml", recipe)


def diagnose(path, *flags, rows=None):
    """Return what `doctor` finds, with its child's part run in this process to spare the imports."""
    from swift_omni_grpo.tools.doctor.examination import examine

    recipe = Recipe.load(path, flags)
    shell = {name: value for name, value in os.environ.items() if name not in {*recipe.env, *recipes.LOCAL}}
    with (
        mock.patch.dict(os.environ, shell | recipe.env, clear=True),
        mock.patch("transformers.PretrainedConfig.__repr__", lambda _: ""),  # for a log line, and most of the time
    ):
        findings = [*check_packages(), *check_spelling(recipe), *examine(recipe, rows, lambda *_: None)]
    return Diagnosis.of(str(path), findings)


def summary(diagnosis):
    return sorted(f"{finding.level} {finding.code}" for finding in diagnosis.findings)


def pretend_installed(monkeypatch, folder, name, version, requires=()):
    """Put another release's metadata ahead of the real one's."""
    info = folder / "site" / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {needed}" for needed in requires)]
    (info / "METADATA").write_text("Metadata-Version: 2.1\n" + "\n".join(lines) + "\n")
    monkeypatch.syspath_prepend(info.parent)
