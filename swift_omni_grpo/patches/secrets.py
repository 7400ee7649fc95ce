"""Keeps API keys, tokens and passwords out of what ms-swift prints and stores."""

import functools
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.recipe import SUFFIXES, read_recipe, store_recipe
from swift_omni_grpo.utils.secrets import redact, remember, secrets_in, secrets_in_text, without_secrets
from swift_omni_grpo.utils.upstream import is_megatron, resolve, wrap

if TYPE_CHECKING:
    from swift.arguments import BaseArguments
    from transformers import Trainer

_ARGUMENTS = "swift.arguments.base_args.base_args"
_RECIPE = "SWIFT_CONFIG_FILE"
_MEGATRON_STORES = ("utils.megatron_lm_utils", "callbacks.tensorboard", "callbacks.wandb", "callbacks.swanlab")


@patch("swift.cli.main:parse_yaml_args", "ms-swift 4.6", "it masks keys")
def redacted_output(target: str) -> None:
    """The command line, the arguments and each variable that the shell overrides are printed with their keys."""
    wrap("logging:Formatter.format")(lambda original, *args, **kwargs: redact(original(*args, **kwargs)))
    resolve("swift.cli.main").print = lambda text, **options: print(redact(text), **options)

    @wrap("sys:excepthook")
    def _report(original: Original, *exc_info: Any) -> None:
        text = "".join(traceback.format_exception(*exc_info))
        if redact(text) == text:
            original(*exc_info)
        else:
            sys.stderr.write(redact(text))

    @wrap(target)
    def _(original: Original, words: list[str]) -> None:
        if words and words[0].endswith(SUFFIXES):
            read_recipe(Path(words[0]))  # which remembers its keys
        original(words)


@patch(f"{_ARGUMENTS}:BaseArguments", "ms-swift 4.6", "it leaves keys out")
def unstored_secrets(target: str) -> None:
    """Keys are stored in args.json, the recipe's copy, training_args.bin and the trackers' hyperparameters."""
    wrap(f"{_ARGUMENTS}:check_json_format")(_stored_arguments)
    wrap("transformers:TrainingArguments.to_dict")(_stored_arguments)

    @wrap(f"{target}._init_model_kwargs")
    def _remember(original: Original, args: "BaseArguments") -> None:
        remember(vars(args))  # a model_kwargs that is not quite JSON is logged
        original(args)
        remember(vars(args))  # it may have named a file

    @wrap(f"{target}.save_args")
    def _save_args(original: Original, args: "BaseArguments", output_dir: str | None = None) -> None:
        if is_megatron(args):
            _patch_megatron()
        recipe = os.environ.pop(_RECIPE, "")
        try:
            original(args, output_dir)
        finally:
            os.environ[_RECIPE] = recipe
        if recipe and resolve("swift.utils:is_master")():
            _copy_recipe(Path(recipe), Path(output_dir or args.output_dir, Path(recipe).name))

    @wrap("swift.trainers.mixin:SwiftMixin._save")
    def _save(original: Original, trainer: "Trainer", *args: object, **kwargs: object) -> None:
        values = vars(trainer.args)
        kept = without_secrets(values)
        changed = {name: kept.get(name) for name, value in values.items() if kept.get(name) is not value}
        with temporarily(trainer.args, **changed):
            original(trainer, *args, **kwargs)


@functools.cache
def _patch_megatron() -> None:
    for module in _MEGATRON_STORES:
        wrap(f"swift.megatron.{module}:check_json_format")(_stored_arguments)


def _stored_arguments(original: Original, *args: object, **kwargs: object) -> dict[str, Any]:
    values = original(*args, **kwargs)
    stored = dict.fromkeys(values) | without_secrets(values)
    if isinstance(text := stored.get("training_args"), str):  # their repr
        stored["training_args"] = redact(text)
    return stored


def _copy_recipe(recipe: Path, copy: Path) -> None:
    """Copy a recipe. One that holds a key loses it, and its comments, which may hold some too."""
    if copy.exists() and copy.samefile(recipe):
        return
    values, text = read_recipe(recipe), recipe.read_text(encoding="utf-8")
    if any(secrets_in(values)) or any(secrets_in_text(text)):
        store_recipe(values, copy)
    else:
        shutil.copy(recipe, copy)
