"""Takes over `swift rollout`'s processes and socket. Its arguments and engine set-up stay ms-swift's."""

import multiprocessing
import os
import socket
import threading
import time
from typing import Any

from swift_omni_grpo.errors import ConfigError, HostError
from swift_omni_grpo.rollout.engine_process import EngineProcess
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.host import patch, replace, seam, wrap
from swift_omni_grpo.utils.processes import die_with_parent
from swift_omni_grpo.utils.stacks import answer_stack_requests

_ROLLOUT = "swift.pipelines.infer.rollout"
_DEPLOY = f"{_ROLLOUT}:SwiftRolloutDeploy"


@patch
def guarded_server() -> None:
    """ms-swift 4.6's server has no deadline, loses worker errors, blocks its event loop and moves off a taken port."""
    from swift_omni_grpo.host.server.routes import Routes

    replace("swift.arguments.deploy_args:find_free_port", lambda port: port)
    replace(f"{_DEPLOY}._start_data_parallel_workers", _start_engines)
    replace(f"{_DEPLOY}.run", _run)

    @wrap(f"{_DEPLOY}._register_rl_rollout_app")
    def _(register_stock_routes: Any, deploy: Any) -> None:
        deploy.listener = _listen(deploy.args.host, deploy.args.port)
        deploy.engines = []
        Routes(deploy).register(register_stock_routes)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"The server cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). "
            "End the process that holds the port, or give both sides another."
        ) from error


def _start_engines(deploy: Any) -> None:
    context = multiprocessing.get_context("spawn")
    for rank in range(deploy.num_connections):
        ours, theirs = context.Pipe()
        process = context.Process(target=_engine_main, args=(deploy.args, rank, deploy.master_port, theirs))
        process.start()
        theirs.close()  # so that the engine's death reads as the pipe's end
        assert process.pid is not None
        deploy.engines.append(EngineProcess(f"engine {rank}", process.pid, ours, Settings.load()))


def _engine_main(args: Any, rank: int, master_port: int, connection: Any) -> None:
    from swift_omni_grpo.host.install import configure, install
    from swift_omni_grpo.host.server.service import EngineService

    die_with_parent()
    answer_stack_requests()
    install()
    configure(args)

    @wrap(f"{_ROLLOUT}:get_rollout_engine_type")
    def _(original: Any, args: Any, engine: Any) -> EngineService:
        return EngineService(engine, original(args, engine), connection)

    loop = seam(f"{_ROLLOUT}:{'llm_worker_entry' if args.vllm_use_async_engine else 'llm_worker'}")
    loop(args, rank, master_port, connection)


def _run(deploy: Any) -> None:
    """Serve from the first moment, so that /health can say "starting". A failed start ends the process."""
    import uvicorn

    engines = deploy.engines
    deploy._warn_if_unauthenticated()
    answer_stack_requests()
    server = uvicorn.Server(
        uvicorn.Config(
            deploy.app, log_level=deploy.args.log_level, lifespan="off", access_log=False, timeout_graceful_shutdown=1
        )
    )

    def await_start() -> None:
        while not all(engine.ready for engine in engines):
            if any(engine.failure for engine in engines):
                server.should_exit = True
                return
            time.sleep(0.1)
        seam("swift.utils:get_logger")().info(f"The rollout server is ready on {deploy.args.host}:{deploy.args.port}.")

    threading.Thread(target=await_start, daemon=True).start()
    try:
        server.run(sockets=[deploy.listener])
        failures = [engine.failure for engine in engines if engine.failure and not engine.ready]
    finally:
        for engine in engines:
            engine.stop()
    if failures:
        raise HostError(failures[0])
