"""Generates completions so that a bad prompt costs only itself, and no wait is without a deadline."""

import asyncio
import functools
import math
import os
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from swift.infer_engine.protocol import RequestConfig, RolloutInferRequest, RolloutOutput

from swift_omni_grpo.errors import DeadlineExceeded, MediaError, UpstreamError
from swift_omni_grpo.media import reading
from swift_omni_grpo.records import failed_output
from swift_omni_grpo.rollout.engine_input import check_media_limits, encoder_demand
from swift_omni_grpo.rollout.turns import with_turns
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.deadline import in_background, within
from swift_omni_grpo.utils.rows import RowFailure, prompt_key

if TYPE_CHECKING:
    from swift.infer_engine import GRPOVllmEngine
    from swift.rollout.multi_turn import RolloutScheduler
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

_POLL = 0.5
_PROBE = 5.0


@dataclass(eq=False)
class Request:
    """One completion to sample. `outputs` is set once it has finished or failed."""

    prompt: RolloutInferRequest | dict[str, Any]
    config: RequestConfig
    position: int  # among those that were added with it
    key: str  # equal within a group
    outputs: list[RolloutOutput] | None = None


class Generation:
    """Runs an engine until every request has finished. Requests may be added and aborted meanwhile, from `report`."""

    def __init__(self, engine: "GRPOVllmEngine", settings: Settings, report: Callable[[str], None]) -> None:
        """`report` is called with the phase at every token, and at least twice a second."""
        self._engine, self._settings, self._report = engine, settings, report
        self._added: list[Request] = []  # not yet given to vLLM
        self._unfinished: dict[Request, None] = {}  # oldest first
        self.finished: deque[Request] = deque()  # for `report` to take
        self.tokens = 0
        self._progressed = time.monotonic()

    def add(self, prompts: list[Any], config: RequestConfig) -> list[Request]:
        """Add a request for each prompt, and return them."""
        keys = [prompt_key(prompt if isinstance(prompt, dict) else vars(prompt)) for prompt in prompts]
        requests = [Request(prompt, config, at, keys[at]) for at, prompt in enumerate(prompts)]
        self._added += requests
        self._unfinished |= dict.fromkeys(requests)
        return requests

    def fail(self, requests: Iterable[Request], failure: RowFailure) -> None:
        """End those of the requests that are unfinished with `failure`. vLLM then aborts them."""
        for request in list(requests):
            self._finish(request, [failed_output(failure)])

    def run(self) -> None:
        """Generate on vLLM's synchronous engine."""
        engine, core = self._engine, self._engine.engine
        engine.template.set_mode("vllm")
        running: dict[str, tuple[Request, dict[str, Any]]] = {}  # by vLLM's id, each with its encoded prompt
        try:
            adapter = engine._get_grpo_lora_request()
            while self._unfinished:
                for request, inputs in self._encode(self._take_added()):
                    request_id = uuid.uuid4().hex
                    engine._add_request(inputs, self._params(request, inputs), request_id, adapter)
                    running[request_id] = request, inputs
                    self._heartbeat("generate", progressed=True)
                outputs = _step(core) if running else []
                self.tokens += len(outputs)
                for output in outputs:
                    if output.finished and output.request_id in running:
                        request, inputs = running.pop(output.request_id)
                        response = engine._create_chat_completion_response(
                            output, inputs, request.config, output.request_id
                        )
                        self._finish(request, [RolloutOutput(response=response)])
                self._heartbeat("generate", progressed=bool(outputs))
                if self._stalled():
                    within(_PROBE, self._engine_stuck(), lambda: ping(core))
                    self._give_up_on_oldest()
                if failed := [request_id for request_id, (request, _) in running.items() if request.outputs]:
                    core.abort_request(failed)
                    running = {request_id: one for request_id, one in running.items() if not one[0].outputs}
        except DeadlineExceeded:
            raise
        except Exception:
            if running and not getattr(getattr(core.engine_core, "resources", None), "engine_dead", False):
                core.abort_request(list(running))  # or they would turn up in the next batch
            raise

    async def run_async(self, scheduler: "RolloutScheduler") -> None:
        """Generate on vLLM's asynchronous engine, through ms-swift's multi-turn scheduler if there is one."""
        engine = self._engine
        add_request = engine._add_request

        async def watched(inputs: dict[str, Any], *args: object, **kwargs: object) -> Any:
            async for output in add_request(inputs, *args, **kwargs):
                self.tokens += 1
                self._heartbeat("generate", progressed=True)
                yield output

        def checked(config: RequestConfig, inputs: dict[str, Any]) -> None:
            if failure := self._admission(inputs):
                raise _NotAdmitted(failure)
            self._heartbeat("generate", progressed=True)
            type(engine).set_default_max_tokens(engine, config, inputs)

        async def one(request: Request) -> None:
            try:
                self._finish(request, await with_turns(scheduler, request.prompt, request.config))
            except Exception as error:
                await ping(engine.engine)  # raises if the cause is the engine's death
                self.fail([request], failure_from(error))
            self._heartbeat("generate", progressed=True)

        engine._add_request, engine.set_default_max_tokens = watched, checked
        tasks: dict[Request, asyncio.Future[None]] = {}
        try:
            while self._unfinished:
                tasks |= {request: asyncio.ensure_future(one(request)) for request in self._take_added()}
                done, _ = await asyncio.wait(tasks.values(), timeout=_POLL)
                for task in done:
                    task.result()
                self._heartbeat("generate", progressed=False)
                if self._stalled():
                    answered, _ = await asyncio.wait([asyncio.ensure_future(ping(engine.engine))], timeout=_PROBE)
                    if not answered:
                        raise DeadlineExceeded(f"{self._engine_stuck()} did not finish within {_PROBE:g} s")
                    self._give_up_on_oldest()
                for request in [request for request in tasks if request not in self._unfinished]:
                    tasks.pop(request).cancel()  # vLLM aborts a request whose reader is cancelled
        finally:
            del engine._add_request, engine.set_default_max_tokens
            for task in tasks.values():
                task.cancel()

    def _take_added(self) -> list[Request]:
        added, self._added = self._added, []
        return [request for request in added if request in self._unfinished]

    def _encode(self, requests: list[Request]) -> list[tuple[Request, dict[str, Any]]]:
        """Encode each distinct prompt once, and return the requests that vLLM can take, each with its encoding."""
        waiting = deque({request.key: request.prompt for request in requests}.items())
        active: dict[Future[dict[str, Any]], tuple[str, float]] = {}
        prompts: dict[str, dict[str, Any]] = {}
        # The media engine times each clip itself, from when a worker takes it.
        limit = math.inf if reading.reads_for(self._engine.template) else self._settings.decode_timeout
        while waiting or active:
            while waiting and len(active) < min(32, os.cpu_count() or 1):
                key, prompt = waiting.popleft()
                encode = functools.partial(self._engine.template.encode, prompt, return_template_inputs=True)
                active[in_background(encode, "decode")] = key, time.monotonic()
            self._heartbeat("decode", progressed=True)
            wait(active, _POLL, FIRST_COMPLETED)
            for future, (key, started) in list(active.items()):
                if future.done():
                    error = future.exception()
                    failure = failure_from(error) if error else None
                    failure = failure or self._admission(prompts.setdefault(key, future.result()))
                elif time.monotonic() - started > limit:
                    failure = RowFailure("stuck", f"its media were not read in {limit:g} s (OMNI_GRPO_DECODE_TIMEOUT)")
                else:
                    continue
                del active[future]
                if failure:
                    self.fail((request for request in requests if request.key == key), failure)
        return [(request, prompts[request.key]) for request in requests if request in self._unfinished]

    def _admission(self, inputs: dict[str, Any]) -> RowFailure | None:
        """Return why vLLM cannot take an encoded prompt, or None if it can."""
        core = self._engine.engine
        length, room = len(inputs["input_ids"]), core.model_config.max_model_len
        if length >= room + self._engine.max_tokens_offset:
            return RowFailure("overlong", f"its {length} tokens leave no room in --vllm_max_model_len {room}")
        demand = encoder_demand(inputs)
        try:
            check_media_limits(self._engine, inputs)
        except ValueError as error:
            return RowFailure("unusable", str(error))
        # vLLM checks each item alone; a video that fits, but not with its audio, would wait for ever.
        if demand and demand > (budget := core.input_processor.mm_encoder_cache_size):
            return RowFailure(
                "overlong",
                f"its media need {demand} embeddings at once and vLLM's encoder cache holds {budget}; "
                "raise max_num_batched_tokens in --vllm_engine_kwargs",
            )
        return None

    def _params(self, request: Request, inputs: dict[str, Any]) -> Any:
        config = deepcopy(request.config)
        self._engine.set_default_max_tokens(config, inputs)
        params = self._engine._prepare_generation_config(config)
        if params.seed is not None:
            params.seed += request.position
        self._engine._add_stop_words(params, config)
        return params

    def _give_up_on_oldest(self) -> None:
        """Fail the oldest unfinished prompt. vLLM admits requests in order, so it may be all that holds up the rest."""
        seconds, oldest = self._settings.stall_timeout, next(iter(self._unfinished), None)
        reason = f"vLLM answered, but gave it no token for {seconds:g} s (OMNI_GRPO_STALL_TIMEOUT)"
        self.fail((one for one in self._unfinished if oldest and one.key == oldest.key), RowFailure("stuck", reason))
        self._heartbeat("generate", progressed=True)

    def _finish(self, request: Request, outputs: list[RolloutOutput]) -> None:
        if request in self._unfinished:
            del self._unfinished[request]
            request.outputs = outputs
            self.finished.append(request)

    def _heartbeat(self, phase: str, *, progressed: bool) -> None:
        if progressed:
            self._progressed = time.monotonic()
        self._report(phase)

    def _stalled(self) -> bool:
        return time.monotonic() - self._progressed > self._settings.stall_timeout and bool(self._unfinished)

    def _engine_stuck(self) -> str:
        return f"The engine is stuck: no token for {self._settings.stall_timeout:g} s, and a call to its workers"


def outputs_of(requests: Iterable[Request]) -> list[RolloutOutput]:
    """Return the outputs of finished requests, in their order."""
    return [output for request in requests for output in request.outputs or ()]


class _NotAdmitted(Exception):
    """Carries the `RowFailure` of a prompt that vLLM cannot take out of ms-swift's scheduler."""


def ping(core: "LLMEngine | AsyncLLM") -> Any:
    """Make a call that every vLLM worker must answer. On the asynchronous engine the result is awaitable."""
    return core.collective_rpc("check_health")


def failure_from(error: BaseException) -> RowFailure:
    """Return the failure of a prompt on which the template or the engine raised."""
    if isinstance(error, _NotAdmitted):
        return error.args[0]
    if isinstance(error, MediaError):  # the trainer has read this file, or it would not have asked
        if error.timed_out:
            return RowFailure("stuck", str(error))
        return RowFailure("refused", f"{error}. The server must see the same files as the trainer")
    return RowFailure("refused", str(error)) if isinstance(error, UpstreamError) else RowFailure.unencodable(error)


def _step(core: "LLMEngine") -> list[Any]:
    """Run one engine step and return its outputs, or [] if a separate engine process gives none within `_POLL`."""
    outputs = getattr(core.engine_core, "outputs_queue", None)
    if outputs is None:
        return core.step()
    outputs.get = functools.partial(queue.Queue.get, outputs, timeout=_POLL)
    try:
        return core.step()
    except queue.Empty:
        return []
    finally:
        del outputs.get
