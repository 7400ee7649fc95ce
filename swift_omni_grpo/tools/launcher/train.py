"""Implements `train()`, which the command, the demos and notebooks all call."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.server.from_recipe import listed
from swift_omni_grpo.tools.launcher import notebook_functions, watch
from swift_omni_grpo.tools.launcher.plan import plan
from swift_omni_grpo.tools.launcher.progress import Result
from swift_omni_grpo.tools.launcher.resume import find_resumption
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.recipe import Recipe, as_flags, read_flags, read_recipe, store_recipe
from swift_omni_grpo.utils.secrets import without_secrets

Source = str | os.PathLike[str] | Mapping[str, Any]
_print = functools.partial(print, flush=True)


def train(
    recipe: Source,
    /,
    *flags: str,
    doctor: bool = True,
    verbose: bool = False,
    logs: str | Path | None = None,
    say: Callable[[str], None] = _print,
    resume: bool = False,
    **overrides: Any,
) -> Result:
    """Check a recipe (a file or a dict), start the server that it describes, train, and stop everything.

    `flags` are ms-swift's, as on a command line. `overrides` replace the recipe's keys, and None removes one;
    `ENV={...}` does the same to single variables, the shell's included. The work is done in child processes,
    which get the `@reward` functions defined here. `say` gets each line of progress. With `resume`, it goes on from
    the newest whole checkpoint in `output_dir`, if there is one.
    """
    values, environ = with_overrides(recipe, overrides)
    final = values | read_flags(flags)
    folder = _log_folder(logs, str(final.get("output_dir") or "output"))
    if isinstance(recipe, Mapping) or overrides:
        store_recipe(values, path := folder / "recipe.yaml")
        # The stored recipe lacks the entries that hold a secret, so those travel as flags and variables.
        stored = without_secrets(values)
        left_out = {key: value for key, value in values.items() if key != "ENV" and stored.get(key) != value}
        flags = (*as_flags(left_out), *flags)
        environ = {name: str(value) for name, value in values["ENV"].items() if name not in stored["ENV"]} | environ
    else:
        path = Path(recipe)
    plugins = notebook_functions.write_plugin(listed(final.get("reward_funcs")), folder)
    with environment(environ):
        loaded = Recipe.load(path, flags)
        if resume:
            resume_flags, final_checkpoint = find_resumption(loaded.values, say)
            if final_checkpoint:
                return Result(final_checkpoint.parent, final_checkpoint, folder, [])
            loaded = Recipe.load(path, [*flags, *resume_flags])
        planned = plan(loaded, plugins)
    if doctor:
        say("Checking the recipe, the environment and the data")
        watch.run_doctor(planned.doctor, folder, say)
    return watch.run_plan(planned, folder, say, verbose)


def with_overrides(recipe: Source, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the overridden recipe as plain data, and this process's variables without those that `overrides` set."""
    values = dict(recipe) if isinstance(recipe, Mapping) else read_recipe(Path(recipe).expanduser())
    blocks = [source.get("ENV") or {} for source in (values, overrides)]
    if not all(isinstance(block, Mapping) for block in blocks):
        raise ConfigError("ENV must be a dict of variables, such as ENV={'FPS': 2}.")
    variables = {name: value for name, value in {**blocks[0], **blocks[1]}.items() if value is not None}
    values = {key: value for key, value in {**values, **overrides, "ENV": variables}.items() if value is not None}
    environ = {name: value for name, value in os.environ.items() if name not in blocks[1]}
    return json.loads(json.dumps(values, default=_plain)), environ


def _plain(value: object) -> Any:
    if callable(value):
        raise ConfigError(f"A recipe cannot hold {value!r}. Mark a reward with @reward, and give its name.")
    return str(value)


def _log_folder(given: str | Path | None, output_dir: str) -> Path:
    """Create and return the folder for the logs.

    By default it is a new one, since runs and nodes may share an output_dir.
    """
    folder = Path(given or Path(output_dir, "logs")).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return folder if given else Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder))
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from error
