"""Takes over `swift rollout`'s processes and socket. Its arguments and engine set-up stay ms-swift's."""

import ipaddress
import multiprocessing
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn

from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.patches.rollout_server import guarded_server, recorded_turns
from swift_omni_grpo.patches.secrets import redacted_output
from swift_omni_grpo.server.engine_process import EngineProcess
from swift_omni_grpo.server.routes import Routes
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.ports import listen
from swift_omni_grpo.utils.processes import die_with_parent
from swift_omni_grpo.utils.secrets import remember
from swift_omni_grpo.utils.stacks import answer_stack_requests
from swift_omni_grpo.utils.upstream import logger, resolve, wrap

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from swift.arguments import RolloutArguments
    from swift.infer_engine import GRPOVllmEngine
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy

_ROLLOUT = "swift.pipelines.infer.rollout"
Prepare = Callable[[Any], object]


def take_over(prepare: Prepare, settings: Settings) -> None:
    """Replace `swift rollout`'s route set-up, engine start and main loop with the plugin's.

    `prepare` sets the plugin up in each engine process, which is spawned without it.
    """
    guarded_server(partial(_set_up, settings), lambda deploy: _start_engines(deploy, prepare, settings), _run)


def _set_up(settings: Settings, register_stock_routes: Callable[..., None], deploy: "SwiftRolloutDeploy") -> None:
    remedy = "End the process that holds the port, or give both sides another."
    deploy.listener, deploy.engines = listen(deploy.args.host, deploy.args.port, remedy), []
    Routes(deploy, settings).register(register_stock_routes)
    address = ipaddress.ip_address(deploy.listener.getsockname()[0])
    if not (deploy.args.api_key or address.is_loopback or address.is_unspecified):
        raise ConfigError(
            f"Other machines can reach the server on {deploy.args.host}, so it needs a key. Set OMNI_GRPO_API_KEY to "
            "one value on the server and on the trainer, or use 127.0.0.1."
        )


def _start_engines(deploy: "SwiftRolloutDeploy", prepare: Prepare, settings: Settings) -> None:
    context = multiprocessing.get_context("spawn")
    for rank in range(deploy.num_connections):
        ours, theirs = context.Pipe()
        process = context.Process(target=_engine_main, args=(prepare, deploy.args, rank, deploy.master_port, theirs))
        process.start()
        theirs.close()  # so that the engine's death reads as the pipe's end
        assert process.pid is not None
        deploy.engines.append(EngineProcess(f"engine {rank}", process.pid, ours, settings))


def _engine_main(
    prepare: Prepare, args: "RolloutArguments", rank: int, master_port: int, connection: "Connection"
) -> None:
    from swift_omni_grpo.server.service import EngineService

    die_with_parent()
    answer_stack_requests()
    redacted_output()
    remember(vars(args))
    prepare(args)
    recorded_turns()

    @wrap(f"{_ROLLOUT}:get_rollout_engine_type")
    def _(original: Callable[..., Any], args: "RolloutArguments", engine: "GRPOVllmEngine") -> EngineService:
        return EngineService(engine, original(args, engine), connection, Settings.load())

    loop = resolve(f"{_ROLLOUT}:{'llm_worker_entry' if args.vllm_use_async_engine else 'llm_worker'}")
    loop(args, rank, master_port, connection)


def _run(deploy: "SwiftRolloutDeploy") -> None:
    """Serve from the first moment, so that /health can say "starting". A failed start ends the process."""
    engines = deploy.engines
    if not deploy.args.api_key:
        logger.info("The server has no key (OMNI_GRPO_API_KEY), so it answers only on loopback.")
    answer_stack_requests()
    options: dict[str, Any] = {"lifespan": "off", "access_log": False, "timeout_graceful_shutdown": 1}
    options["forwarded_allow_ips"] = ["127.0.0.1", "::1"]  # or FORWARDED_ALLOW_IPS could let anyone claim loopback
    server = uvicorn.Server(uvicorn.Config(deploy.app, log_level=deploy.args.log_level, **options))

    def await_start() -> None:
        while not all(engine.ready for engine in engines):
            if any(engine.failure for engine in engines):
                server.should_exit = True
                return
            time.sleep(0.1)
        logger.info(f"The rollout server is ready on {deploy.args.host}:{deploy.args.port}.")

    threading.Thread(target=await_start, daemon=True).start()
    try:
        server.run(sockets=[deploy.listener])
        failures = [engine.failure for engine in engines if engine.failure and not engine.ready]
    finally:
        for engine in engines:
            engine.stop()
    if failures:
        raise UpstreamError(failures[0])
