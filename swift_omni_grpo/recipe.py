"""Reads an ms-swift recipe, with errors that name the file and the place."""

import json
from pathlib import Path
from typing import Any

import yaml

from swift_omni_grpo.errors import ConfigError

SUFFIXES = (".yaml", ".yml", ".json")


def read_recipe(path: Path) -> dict[str, Any]:
    if path.suffix not in SUFFIXES:
        raise ConfigError(f"ms-swift would not take {path} for a recipe: its name must end in {', '.join(SUFFIXES)}.")
    try:
        text = path.read_text(encoding="utf-8")
        recipe = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except OSError as error:
        raise ConfigError(f"The recipe {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"The recipe {path} is not UTF-8, which ms-swift needs. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"The recipe {path} has a syntax error: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("ENV") or {}, dict):
        raise ConfigError(f"The recipe {path} must hold `flag: value` lines, and `NAME: value` lines under ENV.")
    return recipe
