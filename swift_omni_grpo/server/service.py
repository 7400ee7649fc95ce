"""Handles the calls that reach an engine process. None runs during a weight update, so the version needs no lock."""

import asyncio
import functools
import inspect
import os
from typing import TYPE_CHECKING, Any

from swift.infer_engine.protocol import RequestConfig
from vllm.v1.engine.exceptions import EngineDeadError

from swift_omni_grpo.errors import DataError, DeadlineExceeded, ServerFault
from swift_omni_grpo.media import active_settings, reading
from swift_omni_grpo.records import TURNS, failure_of
from swift_omni_grpo.rollout.generation import Generation, outputs_of, ping
from swift_omni_grpo.rollout.remote_errors import pack_error, unpack_error
from swift_omni_grpo.server.stream import Stream
from swift_omni_grpo.server.supervisor import RESTARTED
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.rows import describe

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from swift.infer_engine import GRPOVllmEngine
    from swift.rollout.multi_turn import RolloutScheduler


async def _awaited(value: object) -> Any:
    """Return the result of a vLLM method, which is a coroutine on the asynchronous engine."""
    return await value if inspect.isawaitable(value) else value


def _failure(error: Exception, name: str) -> dict[str, Any]:
    """Return the reply to the call `name` that raised `error`."""
    # Upstream's exceptions leave the engine in a state that nobody knows; ours say when they do.
    unknown = not type(error).__module__.startswith("swift_omni_grpo") and name in ("bucket", "commit")
    return {"error": pack_error(error, fatal=unknown or isinstance(error, DeadlineExceeded | EngineDeadError))}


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
        self._loop = None if engine.use_async_engine else asyncio.new_event_loop()

    def omni_call(self, call_id: int, name: str, payload: dict[str, Any]) -> Any:
        """Run the call `name`, and send its reply. A call without a `do_` method here goes to vLLM's workers.

        On the asynchronous engine the result is a coroutine, which ms-swift's worker loop awaits.
        """
        answer = self._stream(call_id, payload) if name == "generate" else self._answer(call_id, name, payload)
        return self._loop.run_until_complete(answer) if self._loop else answer

    async def _answer(self, call_id: int, name: str, payload: dict[str, Any]) -> None:
        try:
            call = getattr(self, f"do_{name}", functools.partial(self._workers, name))
            outcome = {"result": await call(**payload)}
        except Exception as error:
            outcome = _failure(error, name)
        self._send(call_id, outcome)

    def _send(self, call_id: int | None, message: dict[str, Any]) -> None:
        self._connection.send({"id": call_id, "version": self._version, **message})

    async def _stream(self, call_id: int, payload: dict[str, Any]) -> None:
        """Run a call to generate, and those that join it before it ends."""
        stream = self._new_stream(payload["suppressed"], payload["deadlines"])
        stream.join(call_id, payload)
        try:
            await self._run(stream.generation)
            stream.send_finished()
        except Exception as error:
            stream.fail(_failure(error, "generate"))

    async def do_abort(self, **_: object) -> None:
        """Do nothing, since the call to abort has ended meanwhile."""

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

    async def do_stock(self, method: str, kwargs: dict[str, Any]) -> Any:
        """Run a command from one of ms-swift's own routes, which GKD and teacher clients use."""
        if method in ("infer", "async_infer"):
            if self._refusal:
                raise ServerFault(f"it serves nothing, because {self._refusal}")
            requests = [r if isinstance(r, dict) else vars(r) for r in kwargs["infer_requests"]]
            generation = self._new_stream([], {}).generation
            added = generation.add(requests, kwargs["request_config"] or RequestConfig())
            await self._run(generation)
            outputs = outputs_of(added)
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

    def _new_stream(self, suppressed: list[int], deadlines: dict[str, float]) -> Stream:
        self._engine.suppressed_token_ids = suppressed
        settings = self._settings.model_copy(update=deadlines)
        if self._reads_media:
            reading.engine().timeout = settings.decode_timeout
        return Stream(self._engine, settings, self._connection, self._send, self._require_version)

    async def _run(self, generation: Generation) -> None:
        if self._loop:
            generation.run()
        else:
            await generation.run_async(self._scheduler)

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
