"""Handles the calls that reach an engine process. They run one at a time, so the weight version needs no lock."""

import asyncio
import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastapi.encoders import jsonable_encoder
from swift.infer_engine.protocol import RequestConfig
from vllm.v1.engine.exceptions import EngineDeadError

from swift_omni_grpo.errors import DataError, DeadlineExceeded, ServerFault
from swift_omni_grpo.media import active_settings, reading
from swift_omni_grpo.records import TURNS, failure_of
from swift_omni_grpo.rollout.generation import Generation, ping
from swift_omni_grpo.rollout.remote_errors import pack_error, unpack_error
from swift_omni_grpo.server.supervisor import RESTARTED
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.rows import describe

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from swift.infer_engine import GRPOVllmEngine
    from swift.rollout.multi_turn import RolloutScheduler

_HEARTBEAT = 0.25


async def _awaited(value: object) -> Any:
    """Return the result of a vLLM method, which is a coroutine on the asynchronous engine."""
    return await value if inspect.isawaitable(value) else value


class EngineService:
    """Serves generation and weight updates on one vLLM engine, and tracks which version of the weights it holds."""

    def __init__(
        self, engine: "GRPOVllmEngine", scheduler: "RolloutScheduler", connection: "Connection", settings: Settings
    ) -> None:
        self.engine = engine.engine  # ms-swift's worker loop looks here on Ctrl-C
        self._engine, self._scheduler, self._connection, self._settings = engine, scheduler, connection, settings
        self._version: str | None = None
        self._refusal = "it was restarted, and has not been synced since" if os.environ.get(RESTARTED) else None
        self._reads_media = reading.reads_for(engine.template)
        self._call_id, self._phase, self._last_heartbeat = -1, "", 0.0
        self._loop = None if engine.use_async_engine else asyncio.new_event_loop()

    def omni_call(self, call_id: int, name: str, payload: dict[str, Any]) -> Any:
        """Run the call `name`, and return its reply. A call without a `do_` method here goes to vLLM's workers.

        On the asynchronous engine the result is a coroutine, which ms-swift's worker loop awaits.
        """
        reply = self._reply(call_id, name, payload)
        return self._loop.run_until_complete(reply) if self._loop else reply

    async def _reply(self, call_id: int, name: str, payload: dict[str, Any]) -> dict[str, Any]:
        self._call_id = call_id
        try:
            call = getattr(self, f"do_{name}", functools.partial(self._workers, name))
            outcome = {"result": await call(**payload)}
        except Exception as error:
            # Upstream's exceptions leave the engine in a state that nobody knows; ours say when they do.
            unknown = not type(error).__module__.startswith("swift_omni_grpo") and name in ("bucket", "commit")
            stuck = isinstance(error, DeadlineExceeded | EngineDeadError)
            outcome = {"error": pack_error(error, fatal=unknown or stuck)}
        return {"id": call_id, "version": self._version, **outcome}

    async def do_ping(self) -> None:
        await _awaited(ping(self.engine))

    async def do_describe(self) -> dict[str, Any]:
        await _awaited(self.engine.reset_mm_cache())
        return {
            "model_type": self._engine.model_meta.model_type,
            "dtype": str(self.engine.model_config.dtype),
            "quantization": self.engine.model_config.quantization,
            "media": active_settings.current(self._engine.template),
        }

    async def do_parameter_names(self) -> list[str]:
        return (await self._workers("stock", method="get_state_keys", args=[]))[0]

    async def do_begin(self, base: str | None, full: bool, load_reports: bool) -> None:
        """Open a weight update, during which nothing is served. A partial one must start from version `base`."""
        if not full:
            self._require_version(base)
        self._version, self._refusal = None, "a weight update is half applied"
        await self._workers("begin", full=full, load_reports=load_reports)

    async def do_commit(self, version: str, manifest: list[str]) -> None:
        """Finish a weight update, and reset the caches that the old weights filled."""
        await self._workers("commit", manifest=manifest)
        if await _awaited(self.engine.reset_prefix_cache()) is False:
            raise ServerFault("vLLM would not reset its prefix cache, which holds results of the old weights")
        await _awaited(self.engine.reset_encoder_cache())
        self._version, self._refusal = version, None

    async def do_generate(
        self,
        requests: list[Any],
        config: dict[str, Any],
        version: str,
        suppressed: list[int],
        deadlines: dict[str, float],
    ) -> dict[str, Any]:
        self._require_version(version)
        outputs = await self._generate(requests, RequestConfig(**config), suppressed, deadlines)
        counts = reading.engine().take_counts() if self._reads_media else {}
        return {"version": self._version, "outputs": jsonable_encoder(outputs), "counts": dict(counts)}

    async def do_stock(self, method: str, kwargs: dict[str, Any]) -> Any:
        """Run a command from one of ms-swift's own routes, which GKD and teacher clients use."""
        if method in ("infer", "async_infer"):
            if self._refusal:
                raise ServerFault(f"it serves nothing, because {self._refusal}")
            requests = [r if isinstance(r, dict) else vars(r) for r in kwargs["infer_requests"]]
            outputs = await self._generate(requests, kwargs["request_config"] or RequestConfig(), [], {})
            for request, output in zip(requests, outputs, strict=False):
                if failure := failure_of(output):
                    raise DataError(f"Cannot serve {describe(request)}: {failure.reason}")
            for output in outputs:
                output.rollout_infos.pop(TURNS, None)
            return outputs
        if method != "collective_rpc":
            return await _awaited(getattr(self.engine, method)(**kwargs))
        name = kwargs["method"]
        if name.startswith("update_"):
            self._version = None
            self._refusal = self._refusal if "adapter" in name else "a weight update is half applied"
        result = await self._workers("stock", method=name, args=list(kwargs.get("args", ())))
        if name == "process_weights_after_loading":
            self._refusal = None
        return result

    async def _generate(
        self, requests: list[Any], config: RequestConfig, suppressed: list[int], deadlines: dict[str, float]
    ) -> Any:
        self._engine.suppressed_token_ids = suppressed
        settings = self._settings.model_copy(update=deadlines)
        if self._reads_media:
            reading.engine().timeout = settings.decode_timeout
        generation = Generation(self._engine, requests, config, settings, self._heartbeat)
        if self._loop:
            return generation.run()
        return await generation.run_async(self._scheduler)

    def _heartbeat(self, phase: str, unfinished: Callable[[], list[int]], tokens: int) -> None:
        if phase != self._phase or time.monotonic() - self._last_heartbeat > _HEARTBEAT:
            self._phase, self._last_heartbeat = phase, time.monotonic()
            progress = {"phase": phase, "unfinished": unfinished(), "tokens": tokens}
            self._connection.send({"id": self._call_id, "progress": progress})

    def _require_version(self, expected: str | None) -> None:
        if self._version is None or self._version != expected:
            held = self._refusal or f"it holds {self._version or 'only its own checkpoint'}"
            raise ServerFault(f"it does not have the trainer's weights ({expected}): {held}")

    async def _workers(self, name: str, **payload: object) -> list[Any]:
        """Run a call on every vLLM worker, and return their results or raise the most telling error."""
        client = self.engine.engine_core
        if self._loop or len(client.core_engines) == 1:
            replies = await _awaited(self.engine.collective_rpc("omni_call", args=(name, payload)))
        else:  # with data parallelism vLLM asks every replica, but passes on the first one's replies alone
            call = ("collective_rpc", "omni_call", None, (name, payload), None)
            asked = [client._call_utility_async(*call, engine=replica) for replica in client.core_engines]
            replies = [reply for replica in await asyncio.gather(*asked) for reply in replica]
        failed = [reply for reply in replies if "error" in reply]
        if failed:
            # A worker's own error says more than the broken link that it causes in the others.
            first = min(failed, key=lambda reply: (not reply["error"]["fatal"], reply["error"]["kind"] == "fault"))
            raise unpack_error(first["error"], f"worker {first['rank']}")
        return [reply["result"] for reply in replies]
