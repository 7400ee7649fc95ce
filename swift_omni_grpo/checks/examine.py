"""Runs every check on a recipe."""

from pathlib import Path

from swift_omni_grpo.checks.findings import Diagnosis, error, warning
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.host import versions
from swift_omni_grpo.recipe import Recipe


def doctor(recipe: str | Path, *flags: str) -> Diagnosis:
    """Check a recipe, with ms-swift's flags laid over it. Loads no weights, and changes nothing in this process."""
    findings = [warning("untested-version", text) for text in versions.untested(versions.host_versions())]
    try:
        Recipe.load(recipe, flags)
    except ConfigError as problem:
        findings.append(error("recipe-unreadable", str(problem)))
    return Diagnosis(str(recipe), findings)
