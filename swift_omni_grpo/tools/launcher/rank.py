"""Runs one rank of a trainer under `omni-grpo train`.

This code is in the process before ms-swift is, because ms-swift loads plugins only after its handshake with the server.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.patches.rollout_server import bounded_handshake
from swift_omni_grpo.patches.secrets import redacted_output
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.recipe import read_flags
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.upstream import replace, resolve, wrap


def run_rank(main: str) -> None:
    """Run ms-swift's `main`, and leave the launcher the cause if it fails."""
    arguments = sys.argv[1:]
    redacted_output()
    resolve("swift.cli.main:parse_yaml_args")(arguments)  # unless that was done on the way into torchrun
    sys.argv[1:] = arguments
    try:
        run = resolve(main)
        _take_server_key(read_flags(arguments).get("model_kwargs"))
        settings = Settings.load()
        bounded_handshake(settings)
        _report_arguments(settings)
        run()
    except Exception as error:
        report_error(error)
        raise


def _take_server_key(model_kwargs: object) -> None:
    """Set the server's key now: ms-swift turns model_kwargs into variables only after the first handshake."""
    for name, value in resolve("swift.utils:json_parse_to_dict")(model_kwargs).items():
        if name.upper() == "OMNI_GRPO_API_KEY":
            os.environ[name.upper()] = str(value)


def _report_arguments(settings: Settings) -> None:
    """Make ms-swift's parser raise ConfigError, and tell the launcher the output folder that it settles on."""

    def refuse(parser: object, message: str) -> NoReturn:
        raise ConfigError(f"ms-swift refused the recipe: {message}")

    replace("transformers:HfArgumentParser.error", refuse)  # in place of pages of usage
    if settings.server_devices:  # it calls vllm_max_model_len ignored, but the server was given it
        replace("swift.arguments:RLHFArguments._external_vllm_warning", lambda args: None)

    @wrap("swift.pipelines.base:SwiftPipeline._parse_args")
    def _(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        parsed = original(*args, **kwargs)
        if folder := getattr(parsed, "output_dir", None):
            files = {name: Path(folder, name) for name in notes.FOLLOWED}  # an earlier run may have begun them
            sizes = {name: path.stat().st_size if path.exists() else 0 for name, path in files.items()}
            notes.Notes.of_launcher().write(notes.OUTPUT_DIR, json.dumps([folder, sizes]))
        return parsed


def report_error(error: Exception) -> None:
    """Leave the parent process an error's message: without secrets, and with its place unless it is the plugin's."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"It stopped at {place.filename}:{place.lineno} with {type(error).__name__}: "
    text = str(error) if isinstance(error, OmniGRPOError) else f"{where}{error}"
    notes.Notes.of_launcher().write(notes.ERROR, redact(text))
