"""Patches `swift rollout`'s server and its client, so that both have deadlines."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from swift_omni_grpo.errors import ServerFault
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.rollout.turns import record_turn
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.deadline import within
from swift_omni_grpo.utils.upstream import replace, wrap

if TYPE_CHECKING:
    from swift.rlhf_trainers.vllm_client import VLLMClient

Method = Callable[..., None]


@patch("swift.pipelines.infer.rollout:SwiftRolloutDeploy", "ms-swift 4.6", "none is left", "modelscope/ms-swift#8180")
def guarded_server(deploy: str, set_up: Method, start_engines: Method, run: Method) -> None:
    """The server has no deadline, answers a failed load with 200, blocks its event loop and moves off a taken port."""
    replace("swift.arguments.deploy_args:find_free_port", lambda port: port)
    wrap(f"{deploy}._register_rl_rollout_app")(set_up)
    replace(f"{deploy}._start_data_parallel_workers", start_engines)
    replace(f"{deploy}.run", run)


@wrapping("swift.infer_engine:GRPOVllmEngine._create_chat_completion_response", "ms-swift 4.6", "it reports each turn")
def recorded_turns(original: Original, *args: object, **kwargs: object) -> object:
    """A server's multi-turn scheduler reports only the last turn as vLLM saw it."""
    return record_turn(original(*args, **kwargs))


@patch("swift.rlhf_trainers.vllm_client:VLLMClient", "ms-swift 4.6", "they have both", "modelscope/ms-swift#9416")
def bounded_handshake(target: str, settings: Settings) -> None:
    """The trainer's first calls to the server have no deadline and no API key."""

    @wrap(f"{target}.check_server")
    def _await_server(original: Original, client: "VLLMClient", *args: object, **kwargs: object) -> None:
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

    def bounded(original: Original, client: "VLLMClient", *args: object, **kwargs: object) -> None:
        if not threading.main_thread().is_alive():  # at exit, when Python may refuse a new thread
            return original(client, *args, **kwargs)
        try:
            return within(settings.sync_timeout, "it", lambda: original(client, *args, **kwargs))
        except Exception as error:  # ms-swift raises bare Exceptions
            raise ServerFault(
                f"The first handshake with {', '.join(client.base_urls)} failed: {error}. Check the server's log, and "
                f"that its sync port {client.group_ports[0]} is open. OMNI_GRPO_SYNC_TIMEOUT sets the deadline."
            ) from error

    wrap(f"{target}.close_communicator")(bounded)
    wrap(f"{target}.init_communicator")(bounded)
