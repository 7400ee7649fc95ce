"""Reads a recipe's values with ms-swift's own parser, one key at a time, so that every bad one is named."""

import functools
from collections.abc import Generator, Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any, NoReturn

from swift.arguments import RLHFArguments, RolloutArguments
from swift.utils.utils import _patch_get_type_hints
from transformers import HfArgumentParser

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor.findings import Finding, error, warning
from swift_omni_grpo.tools.doctor.megatron import megatron_arguments
from swift_omni_grpo.tools.doctor.spelling import Command
from swift_omni_grpo.utils.recipe import as_flags
from swift_omni_grpo.utils.wording import suggestion


def arguments_class(command: Command) -> Any:
    if command == "megatron rlhf":
        return megatron_arguments()
    return RLHFArguments if command == "swift rlhf" else RolloutArguments


@functools.cache
def _parser(command: Command) -> Any:
    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ConfigError(message)

    with _patch_get_type_hints():
        return Parser([arguments_class(command)])


def parse(command: Command, values: Mapping[str, Any]) -> Generator[Finding, None, dict[str, Any]]:
    """Yield a finding for each bad key, and return all the command's typed arguments.

    A refused key keeps its default.
    """
    parser, accepted = _parser(command), {}
    names = [field.name for field in fields(arguments_class(command)) if field.init]
    for key, value in values.items():
        words = as_flags({key: value})
        try:
            _, left = (None, words) if "help".startswith(key) else parser.parse_known_args(words)
        except ConfigError as problem:
            if not str(problem).startswith("ambiguous option"):
                yield error("bad-value", f"{key}: {str(problem).partition(': ')[2]}.", _remedy(value))
                continue
            left = words
        if left == words:
            level = warning if values.get("ignore_args_error") else error
            yield level("unknown-key", f"`{command}` has no key {key}.", suggestion(key, names, "Remove it."))
        elif left:
            yield error("bad-value", f"{key} takes one value, and has {len(words) - 1}.", "Keep one.")
        elif value is not None:
            accepted[key] = value
        elif getattr(parser.parse_known_args(words)[0], key, None) is not None:
            yield error("bad-value", f"{key} has no value, which ms-swift reads as the word 'None'.", _remedy(None))
    parsed = vars(parser.parse_known_args(as_flags(accepted))[0])
    return {name: deepcopy(parsed[name]) for name in names}  # the parser keeps its default lists


def _remedy(value: object) -> str:
    if value is None:
        return "Give it a value, or remove the key for its default."
    if isinstance(value, bool):
        return "YAML reads no, off, yes and on as false and true. To mean the word, put it in quotes."
    return "Correct the value."
