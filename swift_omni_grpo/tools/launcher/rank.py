"""A trainer under `omni-grpo train`, which is in the process before ms-swift is: plugins come after the handshake."""

import json
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from swift_omni_grpo.errors import ConfigError, OmniGRPOError, ServerFault
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.deadline import within
from swift_omni_grpo.utils.host import patch, replace, seam, wrap

_CLIENT = "swift.rlhf_trainers.vllm_client:VLLMClient"


def run_rank(main: str) -> None:
    """Run ms-swift's `main`, and leave the launcher the cause if it fails."""
    arguments = sys.argv[1:]
    seam("swift.cli.main:parse_yaml_args")(arguments)  # unless that was done on the way into torchrun
    sys.argv[1:] = arguments
    try:
        run = seam(main)
        bounded_handshake()
        _report_arguments()
        run()
    except Exception as error:
        notes.Notes.of_launcher().write(notes.ERROR, describe(error))
        raise


@patch
def bounded_handshake() -> None:
    """ms-swift 4.6 makes its first calls to the server with no deadline and no API key."""
    settings = Settings.load()

    @wrap(f"{_CLIENT}.check_server")
    def _await_server(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
        if settings.api_key:
            for session in client.sessions:
                session.headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        try:
            original(client, *args, **kwargs)
        except OSError as error:
            raise ServerFault(
                f"{error} (vllm_server_timeout). Start the server with `omni-grpo serve`, or have it started for you "
                "with OMNI_GRPO_SERVER_DEVICES."
            ) from error

    def bounded(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
        if not threading.main_thread().is_alive():  # at exit, when Python may refuse a new thread
            return original(client, *args, **kwargs)
        try:
            return within(settings.sync_timeout, "it", lambda: original(client, *args, **kwargs))
        except Exception as error:  # ms-swift raises bare Exceptions
            raise ServerFault(
                f"The first handshake with {', '.join(client.base_urls)} failed: {error}. Check the server's log, and "
                f"that its sync port {client.group_ports[0]} is open. OMNI_GRPO_SYNC_TIMEOUT sets the deadline."
            ) from error

    wrap(f"{_CLIENT}.close_communicator")(bounded)
    wrap(f"{_CLIENT}.init_communicator")(bounded)


def _report_arguments() -> None:
    def refuse(parser: Any, message: str) -> NoReturn:
        raise ConfigError(f"ms-swift refused the recipe: {message}")

    replace("transformers:HfArgumentParser.error", refuse)  # in place of pages of usage
    if Settings.load().server_devices:  # it calls vllm_max_model_len ignored, but the server was given it
        replace("swift.arguments:RLHFArguments._external_vllm_warning", lambda args: None)

    @wrap("swift.pipelines.base:SwiftPipeline._parse_args")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        if folder := getattr(parsed, "output_dir", None):
            files = {name: Path(folder, name) for name in notes.FOLLOWED}  # an earlier run may have begun them
            sizes = {name: path.stat().st_size if path.exists() else 0 for name, path in files.items()}
            notes.Notes.of_launcher().write(notes.OUTPUT_DIR, json.dumps([folder, sizes]))
        return parsed


def describe(error: Exception) -> str:
    if isinstance(error, OmniGRPOError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"It stopped at {place.filename}:{place.lineno} with {type(error).__name__}: {error}"
