"""Generates a batch so that a bad prompt costs only itself, and no wait is without a deadline."""

import asyncio
import functools
import math
import os
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from copy import deepcopy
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

# The phase, the unfinished requests and the tokens so far. It is called for every token, so the list is made on demand.
Report = Callable[[str, Callable[[], list[int]], int], None]


class Generation:
    """The generation of one batch. A request's slot in `_results` holds its outputs once it has finished or failed."""

    def __init__(
        self, engine: "GRPOVllmEngine", requests: list[Any], config: RequestConfig, settings: Settings, report: Report
    ) -> None:
        self._engine, self._requests, self._config = engine, requests, config
        self._settings, self._report = settings, report
        self._keys = [prompt_key(request if isinstance(request, dict) else vars(request)) for request in requests]
        self._results: list[list[RolloutOutput] | None] = [None] * len(requests)
        self._tokens = 0
        self._progressed = time.monotonic()

    def run(self) -> list[RolloutOutput]:
        """Generate on vLLM's synchronous engine, and return the outputs in the order of the requests."""
        engine, core = self._engine, self._engine.engine
        engine.template.set_mode("vllm")
        prompts = self._decode()
        running: dict[str, int] = {}
        try:
            adapter = engine._get_grpo_lora_request()
            for index in self._unfinished():
                request_id = uuid.uuid4().hex
                engine._add_request(prompts[self._keys[index]], self._params(index, prompts), request_id, adapter)
                running[request_id] = index
                self._heartbeat("generate", progressed=True)
            while running:
                outputs = _step(core)
                self._tokens += len(outputs)
                self._heartbeat("generate", progressed=bool(outputs))
                for output in outputs:
                    if output.finished and output.request_id in running:
                        index = running.pop(output.request_id)
                        response = engine._create_chat_completion_response(
                            output, prompts[self._keys[index]], self._config, output.request_id
                        )
                        self._results[index] = [RolloutOutput(response=response)]
                if self._stalled():
                    within(_PROBE, self._engine_stuck(), lambda: ping(core))
                    stuck = self._give_up_on_oldest()
                    core.abort_request([request_id for request_id, index in running.items() if index in stuck])
                    running = {request_id: index for request_id, index in running.items() if index not in stuck}
        except DeadlineExceeded:
            raise
        except Exception:
            if running and not getattr(getattr(core.engine_core, "resources", None), "engine_dead", False):
                core.abort_request(list(running))  # or they would turn up in the next batch
            raise
        return self._outputs()

    async def run_async(self, scheduler: "RolloutScheduler") -> list[RolloutOutput]:
        """Generate on vLLM's asynchronous engine, through ms-swift's multi-turn scheduler if there is one."""
        engine = self._engine
        add_request = engine._add_request

        async def watched(inputs: dict[str, Any], *args: object, **kwargs: object) -> Any:
            async for output in add_request(inputs, *args, **kwargs):
                self._tokens += 1
                self._heartbeat("generate", progressed=True)
                yield output

        def checked(config: RequestConfig, inputs: dict[str, Any]) -> None:
            if failure := self._admission(inputs):
                raise _NotAdmitted(failure)
            self._heartbeat("generate", progressed=True)
            type(engine).set_default_max_tokens(engine, config, inputs)

        async def one(index: int, request: RolloutInferRequest | dict[str, Any]) -> None:
            try:
                self._results[index] = await with_turns(scheduler, request, self._config)
            except _NotAdmitted as refusal:
                self._results[index] = [failed_output(refusal.args[0])]
            except Exception as error:
                await ping(engine.engine)  # raises if the cause is the engine's death
                self._results[index] = [failed_output(_refused(error))]
            self._heartbeat("generate", progressed=True)

        engine._add_request, engine.set_default_max_tokens = watched, checked
        tasks = [asyncio.ensure_future(one(*numbered)) for numbered in enumerate(self._requests)]
        try:
            while unfinished := self._unfinished():
                done, _ = await asyncio.wait([tasks[i] for i in unfinished], timeout=_POLL)
                for task in done:
                    task.result()
                self._heartbeat("generate", progressed=False)
                if self._stalled():
                    answered, _ = await asyncio.wait([asyncio.ensure_future(ping(engine.engine))], timeout=_PROBE)
                    if not answered:
                        raise DeadlineExceeded(f"{self._engine_stuck()} did not finish within {_PROBE:g} s")
                    for index in self._give_up_on_oldest():
                        tasks[index].cancel()  # vLLM aborts a request whose reader is cancelled
        finally:
            del engine._add_request, engine.set_default_max_tokens
            for task in tasks:
                task.cancel()
        return self._outputs()

    def _decode(self) -> dict[str, dict[str, Any]]:
        """Encode each distinct prompt once."""
        waiting = deque(dict(zip(self._keys, self._requests, strict=True)).items())
        active: dict[Future[dict[str, Any]], tuple[str, float]] = {}
        prompts: dict[str, dict[str, Any]] = {}
        # The media engine times each clip itself, from when a worker takes it.
        limit = math.inf if reading.reads_for(self._engine.template) else self._settings.decode_timeout
        while waiting or active:
            while waiting and len(active) < min(32, os.cpu_count() or 1):
                key, request = waiting.popleft()
                encode = functools.partial(self._engine.template.encode, request, return_template_inputs=True)
                active[in_background(encode, "decode")] = key, time.monotonic()
            self._heartbeat("decode", progressed=True)
            wait(active, _POLL, FIRST_COMPLETED)
            for future, (key, started) in list(active.items()):
                if future.done():
                    error = future.exception()
                    failure = _refused(error) if error else self._admission(prompts.setdefault(key, future.result()))
                elif time.monotonic() - started > limit:
                    failure = RowFailure("stuck", f"its media were not read in {limit:g} s (OMNI_GRPO_DECODE_TIMEOUT)")
                else:
                    continue
                del active[future]
                if failure:
                    self._fail(key, failure)
        return prompts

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

    def _params(self, index: int, prompts: dict[str, dict[str, Any]]) -> Any:
        config = deepcopy(self._config)
        self._engine.set_default_max_tokens(config, prompts[self._keys[index]])
        params = self._engine._prepare_generation_config(config)
        if params.seed is not None:
            params.seed += index
        self._engine._add_stop_words(params, config)
        return params

    def _give_up_on_oldest(self) -> set[int]:
        """Fail the oldest unfinished prompt, and return the indices of its requests.

        vLLM admits requests in order, so that prompt may be all that holds up the rest.
        """
        seconds = self._settings.stall_timeout
        reason = f"vLLM answered, but gave it no token for {seconds:g} s (OMNI_GRPO_STALL_TIMEOUT)"
        stuck = self._fail(self._keys[self._unfinished()[0]], RowFailure("stuck", reason))
        self._heartbeat("generate", progressed=True)
        return stuck

    def _fail(self, key: str, failure: RowFailure) -> set[int]:
        """Fail a prompt's unfinished requests, and return their indices."""
        indices = {index for index in self._unfinished() if self._keys[index] == key}
        for index in indices:
            self._results[index] = [failed_output(failure)]
        return indices

    def _heartbeat(self, phase: str, *, progressed: bool) -> None:
        if progressed:
            self._progressed = time.monotonic()
        self._report(phase, self._unfinished, self._tokens)

    def _stalled(self) -> bool:
        return time.monotonic() - self._progressed > self._settings.stall_timeout and bool(self._unfinished())

    def _engine_stuck(self) -> str:
        return f"The engine is stuck: no token for {self._settings.stall_timeout:g} s, and a call to its workers"

    def _unfinished(self) -> list[int]:
        return [index for index, result in enumerate(self._results) if result is None]

    def _outputs(self) -> list[RolloutOutput]:
        return [output for result in self._results for output in result or ()]


class _NotAdmitted(Exception):
    """Carries the `RowFailure` of a prompt that vLLM cannot take out of ms-swift's scheduler."""


def ping(core: "LLMEngine | AsyncLLM") -> Any:
    """Make a call that every vLLM worker must answer. On the asynchronous engine the result is awaitable."""
    return core.collective_rpc("check_health")


def _refused(error: BaseException) -> RowFailure:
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
