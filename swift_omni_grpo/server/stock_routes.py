"""Keeps ms-swift's own routes working on top of the guarded engines.

`swift rlhf` makes its first handshake through them, before it loads plugins. GKD and teacher clients use
them throughout.
"""

import asyncio
import functools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException, Request
from swift.infer_engine.protocol import InitCommunicatorRequest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.server.engine_process import EngineProcess
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.ports import listen
from swift_omni_grpo.utils.upstream import on_cpu

if TYPE_CHECKING:
    from swift.arguments import RolloutArguments
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy

SYNC_GRACE = 9.0  # on top of a sync deadline: the time that a worker has to abort its collective and say so
_ENGINE_ROUTES = (
    "get_model_state_keys", "update_named_param", "update_adapter_flattened_param", "update_adapter_param",
    "update_flattened_params", "process_weights_after_loading", "reset_prefix_cache", "reset_encoder_cache",
    "reset_mm_cache", "infer",
)  # fmt: skip


def sync_host(args: "RolloutArguments", requested: str, request: Request) -> str:
    """Return the address on which to open the sync port: one on which the HTTP port admits trainers.

    Stock ms-swift opens it on every interface.
    """
    if args.host not in ("0.0.0.0", "::"):
        return args.host
    return requested if args.api_key else request.scope["server"][0]


def worker_count(args: "RolloutArguments") -> int:
    return args.vllm_tensor_parallel_size * args.vllm_data_parallel_size


class _Pipe:
    """An adapter that gives an `EngineProcess` the pipe interface that ms-swift's handlers expect."""

    def __init__(self, engine: EngineProcess, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._sent: list[Future[Any]] = []

    def send(self, command: dict[str, Any]) -> None:
        settings = self._settings
        deadline = settings.stall_timeout if "infer" in command["method"] else settings.sync_timeout
        payload = {"method": command["method"], "kwargs": command.get("kwargs", {})}
        self._sent.append(self._engine.submit("stock", payload, deadline))
        if any(future.done() and future.exception() for future in self._sent):
            self.recv()  # the client must not go on to a broadcast

    def recv(self) -> Any:
        """Return the last command's result, or raise the error of an earlier one, for which ms-swift reads no reply."""
        sent, self._sent = self._sent, []
        return [future.result() for future in sent][-1]


def adapt_stock_routes(deploy: "SwiftRolloutDeploy", settings: Settings) -> None:
    """Replace the handlers on `deploy`, before ms-swift registers them."""
    one_at_a_time = threading.Lock()

    def off_the_event_loop(handler: Callable[..., Any]) -> Any:
        def run(*args: object, **kwargs: object) -> Any:
            if handler.__name__.startswith("update_") and on_cpu():
                raise HTTPException(
                    409,
                    "This server runs on a CPU, where ms-swift's own weight sync cannot work. "
                    "Train with --rlhf_type grpo, and add swift-omni-grpo to the trainer's --external_plugins.",
                )
            with one_at_a_time:
                deploy.connections = deploy.connections or [_Pipe(engine, settings) for engine in deploy.engines]
                return asyncio.run(handler(*args, **kwargs))

        @functools.wraps(handler)
        async def route(*args: Any, **kwargs: Any) -> Any:
            return await asyncio.to_thread(run, *args, **kwargs)

        return route

    def submit(name: str, **payload: object) -> "list[Future[Any]]":
        return [engine.submit(name, payload, settings.sync_timeout + SYNC_GRACE) for engine in deploy.engines]

    def get_world_size(request: Request) -> dict[str, int]:
        # On a CPU no worker can join an NCCL group. Told so, the client forms a group of one, which skips NCCL, but
        # binds the sync port under our address: that works on this machine only.
        local = request.client is not None and request.client.host in (request.scope["server"][0], "127.0.0.1")
        return {"world_size": 0 if on_cpu() and local else worker_count(deploy.args)}

    def close_communicator() -> dict[str, str]:
        for future in submit("close_links"):
            future.result()
        deploy.connections = []  # errors of the last trainer's updates are not the next one's
        return {"message": "Closed"}

    def init_communicator(link: InitCommunicatorRequest, request: Request) -> dict[str, str]:
        close_communicator()
        host = sync_host(deploy.args, link.host, request)
        _check_sync_port(host, link.port, request)
        if link.world_size > 1:
            size = worker_count(deploy.args) + 1
            submit("open_stock_link", host=host, port=link.port, world_size=size, timeout=settings.sync_timeout)
        return {"message": "Waiting on the sync port"}

    for name in _ENGINE_ROUTES:
        setattr(deploy, name, off_the_event_loop(getattr(deploy, name)))
    deploy.close_communicator, deploy.init_communicator = close_communicator, init_communicator
    deploy.get_world_size = get_world_size


def _check_sync_port(host: str, port: int, request: Request) -> None:
    """Answer 409 if the sync port is taken or unreachable.

    The check comes first because, once this request is answered, the client waits on the port and no error reaches it.
    """
    remedy = "Open it, or choose another with --vllm_server_group_port."
    try:
        listener = listen(host, port, remedy)
    except ConfigError as busy:
        raise HTTPException(409, f"In phase handshake, the sync port {port} is taken on the server. {remedy}") from busy
    with listener:
        # A proxy or a container that forwards the HTTP port alone shows from here; a firewall further out does not.
        seen_as = request.url.hostname or host
        if not _connects(seen_as, port) and _connects(seen_as, request.url.port or 80):
            raise HTTPException(409, f"In phase handshake, the sync port {port} is closed at {seen_as}. {remedy}")


def _connects(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=3).close()
    except OSError:
        return False
    return True
