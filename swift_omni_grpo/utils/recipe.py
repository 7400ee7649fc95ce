"""Reads ms-swift recipes and flags, with errors that name the file and the place.

Any API key that is read here is masked in messages from then on.
"""

import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.secrets import remember, secrets_in, without_secrets

SUFFIXES = (".yaml", ".yml", ".json")


def read_recipe(path: Path) -> dict[str, Any]:
    """Return a YAML or JSON recipe as it is written, with its ENV block, or raise ConfigError."""
    if path.suffix not in SUFFIXES:
        raise ConfigError(f"ms-swift would not take {path} for a recipe: its name must end in {', '.join(SUFFIXES)}.")
    try:
        with path.open(encoding="utf-8") as file:  # given text, YAML would quote the faulty line, and any key on it
            recipe = json.load(file) if path.suffix == ".json" else yaml.safe_load(file)
    except OSError as error:
        raise ConfigError(f"The recipe {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"The recipe {path} is not UTF-8, which ms-swift needs. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"The recipe {path} has a syntax error: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("ENV") or {}, dict):
        raise ConfigError(f"The recipe {path} must hold `flag: value` lines, and `NAME: value` lines under ENV.")
    remember(recipe)
    return recipe


def store_recipe(values: dict[str, Any], path: Path) -> None:
    """Write a recipe without the entries that hold a secret, such as an API key."""
    if path.suffix == ".json":
        text = json.dumps(without_secrets(values), ensure_ascii=False, indent=2)
    else:
        text = "".join(f"# {name} holds a key, so it is left out.\n" for name in dict(secrets_in(values)))
        text += yaml.safe_dump(without_secrets(values), sort_keys=False, allow_unicode=True)
    path.write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Recipe:
    """A recipe's values, overridden by the flags of a command line."""

    path: Path
    flags: tuple[str, ...]
    values: dict[str, Any]  # by flag name, without ENV; a flag with one word gives no list
    env: dict[str, str]

    @classmethod
    def load(cls, path: str | Path, flags: Sequence[str] = ()) -> "Recipe":
        path = Path(path).expanduser()
        written = read_recipe(path)
        env = {str(name): str(value) for name, value in (written.pop("ENV", None) or {}).items()}
        values = {str(key).replace("-", "_"): value for key, value in written.items()}
        return cls(path, tuple(flags), values | read_flags(flags), env)

    @property
    def environ(self) -> dict[str, str]:
        """Return the environment that a run would see. The shell's variables override the recipe's."""
        return self.env | dict(os.environ)


def read_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Parse `--name word ...` flags into values as a recipe would hold them. The last mention of a name wins."""
    found: dict[str, list[str]] = {}
    words = None
    for flag in flags:
        if flag.startswith("--"):
            name, equals, word = flag[2:].partition("=")
            words = found[name.replace("-", "_")] = [word] if equals else []
        elif words is None:
            raise ConfigError(f"{flag!r} follows no flag. Give one recipe, then flags such as --dataset rows.jsonl.")
        else:
            words.append(flag)
    values = {name: _value(words) for name, words in found.items()}
    remember(values)
    return values


def given_flags() -> dict[str, Any]:
    """Return the flags that the user has set for this process. ms-swift puts a recipe's keys among them."""
    return read_flags(list(itertools.dropwhile(lambda word: not word.startswith("--"), sys.argv)))


def as_flags(values: dict[str, Any]) -> list[str]:
    """Return the command line that ms-swift makes of a recipe's values."""
    flags = []
    for name, value in values.items():
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else str(value)
        flags += [f"--{name}", *(map(str, value) if isinstance(value, list) else [text])]
    return flags


def _value(words: list[str]) -> Any:
    if len(words) != 1:
        return words or True
    word = words[0]
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return int(word) if word.removeprefix("-").isdecimal() and str(int(word)) == word else word
