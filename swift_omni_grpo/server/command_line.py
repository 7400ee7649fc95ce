"""Builds the `swift rollout` command that `omni-grpo serve` supervises."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.server import from_recipe
from swift_omni_grpo.utils.ports import url_of
from swift_omni_grpo.utils.recipe import Recipe, as_flags, read_flags, read_recipe
from swift_omni_grpo.utils.upstream import PLUGIN_PATH


def server_command(arguments: Sequence[str]) -> tuple[list[str], str]:
    """Return the server's command and the URL that reaches it.

    The command loads the plugin, and listens on loopback unless told otherwise. The recipe's ENV block enters this
    process too, since it may hold the supervisor's settings.
    """
    if not arguments:
        raise ConfigError("Give a recipe, or the flags of `swift rollout`, such as: omni-grpo serve --model MODEL")
    recipe: dict[str, Any] = {} if arguments[0].startswith("-") else read_recipe(Path(arguments[0]))
    if "rlhf_type" in recipe:
        return server_command(_from_training_recipe(Recipe.load(arguments[0], arguments[1:])))
    for name, value in (recipe.get("ENV") or {}).items():
        os.environ.setdefault(name, str(value))
    parser = argparse.ArgumentParser(prog="omni-grpo serve", allow_abbrev=False, add_help=False)
    parser.add_argument("--host", default=recipe.get("host", "127.0.0.1"))
    parser.add_argument("--port", type=int, default=str(recipe.get("port", 8000)))
    parser.add_argument("--external_plugins", "--external-plugins", nargs="*", default=recipe.get("external_plugins"))
    ours, rest = parser.parse_known_args(arguments)
    plugins = from_recipe.listed(ours.external_plugins)
    flags = ["--host", ours.host, "--port", str(ours.port), "--external_plugins", str(PLUGIN_PATH), *plugins]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ours.host, ours.host)
    return [sys.executable, "-m", "swift_omni_grpo.server", "rollout", *rest, *flags], url_of(host, ours.port)


def _from_training_recipe(recipe: Recipe) -> list[str]:
    server = from_recipe.local_server(recipe)
    if server is None:
        raise ConfigError(
            f"vllm_server_host in {recipe.path} is not an address of this machine. Run this there, or give this "
            "machine's address with --vllm_server_host."
        )
    os.environ.update(server.environ(recipe.environ))
    given = {name: value for name, value in read_flags(recipe.flags).items() if not name.startswith("vllm_server_")}
    return as_flags(server.values | given)
