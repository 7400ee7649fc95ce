"""Runs weight syncs and generation between the trainer and vLLM, and recovers when either fails."""

import functools
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers.utils import is_torch_npu_available

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ConfigError, DataError, OmniGRPOError, RecoveryFailed, ServerFault
from swift_omni_grpo.records import failed_output, failure_of
from swift_omni_grpo.rollout.arrivals import Arrivals
from swift_omni_grpo.rollout.client import GuardedClient, OnFinished
from swift_omni_grpo.rollout.generation import Generation, outputs_of
from swift_omni_grpo.rollout.groups import Groups
from swift_omni_grpo.rollout.stale import StaleOutputs
from swift_omni_grpo.utils.checkpoints import how_to_resume
from swift_omni_grpo.utils.deadline import in_background
from swift_omni_grpo.utils.rows import RowFailure, describe, prompt_key
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.weight_sync.link import CollectiveStuck
from swift_omni_grpo.weight_sync.sender import ColocatedEngine, WeightSync

if TYPE_CHECKING:
    from swift.infer_engine.protocol import RequestConfig

Batch = tuple[list[Any], "RequestConfig"]  # requests, and how to sample them


class Rollouts:
    """One rank's access to vLLM, whether that is colocated or on servers."""

    def __init__(self, backend: Backend, groups: Groups, engine: Any, client: GuardedClient | None) -> None:
        """Take a colocated `engine`, or in server mode a `client` on one rank. Other ranks only join collectives."""
        self._backend, self._groups, self._engine, self._client = backend, groups, engine, client
        self._weights = WeightSync(backend, ColocatedEngine(engine, backend) if engine else client)
        self._synced_step: int | None = None
        self._recoveries = self._in_a_row = 0
        self._error: OmniGRPOError | None = None  # the client's, which the other ranks have yet to learn of
        self._batches: Counter[tuple[int, bool]] = Counter()
        self._next: tuple[list[Any], Future[list[Any]]] | None = None  # the requests that are being sampled early
        self._stale = StaleOutputs([], [], 0)
        self._fresh: Future[list[Any]] = Future()
        self._arrivals: Arrivals | None = None
        # vLLM-Ascend lays weights out for its device, and ms-swift has a reload of its own for that.
        self.leaves_sync_to_stock = bool(engine) and is_torch_npu_available()
        if self.leaves_sync_to_stock:
            logger.warning(
                "On an Ascend NPU, colocate mode keeps ms-swift's own sync: all weights, and no load reports."
            )

    @property
    def version(self) -> int:
        """Return how many optimizer steps the sampler's weights have taken. Without our syncs, they are current."""
        return self._backend.step if self._synced_step is None else self._synced_step

    def sync(self, *, full: bool = False) -> None:
        """Send the weights to vLLM, and reconnect and try again after a server fault. Collective."""
        self._await_next()
        self._synced_step = self._backend.step
        if full:
            self._weights.invalidate()
        while True:
            try:
                with self._backend.phase("sync"):
                    return self._backend.log(self._weights.push())
            except ServerFault as fault:
                with self._backend.phase("recovery"):
                    self._reconnect("sync", fault)

    def generate(
        self, requests: list[Any], config: "RequestConfig", suppressed: list[int], on_finished: OnFinished = len
    ) -> list[Any]:
        """Return the requests' outputs, with failures as `failed_output`s.

        A prompt is not sent if it is known to fail, or has been sampled early. With servers, `on_finished` gets the
        outputs of each other group as it finishes.
        """
        ready = list(map(self._ready, requests))
        places = [at for at, own in enumerate(ready) if not own]
        asked = [requests[at] for at in places]

        def renumber(finished: dict[int, list[Any]]) -> None:
            on_finished({places[at]: own for at, own in finished.items()})

        if self._client:
            outputs = self._served(asked, config, suppressed, renumber)
        else:
            outputs = self._colocated(asked, config, suppressed)
        if len(asked) == len(requests):
            return outputs
        answers = iter(outputs)  # more than were asked for if a scheduler splits them, and ms-swift then sorts by id
        return [*(output for own in ready for output in own or [next(answers)]), *answers]

    def _ready(self, request: Any) -> list[Any]:
        """Return the outputs that a request has without being sent."""
        if failure := self._known_failure(request):
            return [failed_output(failure)]
        return self._stale.take(request) if self._backend.training else []

    def _known_failure(self, request: Any) -> RowFailure | None:
        return self._groups.replacements.known.get(prompt_key(vars(request)))

    def stream(self, requests: list[Any], config: "RequestConfig", suppressed: list[int]) -> Arrivals:
        """Start sampling all ranks' `requests`, of which each has equally many, in the background. Collective."""
        gathered, first = self._backend.gather(requests), self._backend.rank * len(requests)
        generate = functools.partial(self.generate, gathered, config, suppressed) if self._client else None
        self._arrivals = Arrivals(generate, range(first, first + len(requests)))
        return self._arrivals

    def end_stream(self, outputs: list[Any]) -> None:
        """Take this rank's last outputs of `stream`, and recover the servers if any shows a fault. Collective."""
        if self._recovered_from(outputs):
            self.sync()
        else:
            self._succeeded()

    def abandon(self) -> None:
        """Have the servers abort a `stream` that is still running, because the run ends."""
        if self._arrivals:
            self._arrivals.abandon()

    def start_next(self, fresh: Batch, following: Batch, suppressed: list[int]) -> None:
        """Start sampling in the background: first a `fresh` batch for `take_fresh`, then the next rollout. Collective.

        All ranks give the same `fresh` requests, and their own of the `following` rollout. What is left of the last
        such rollout is dropped, so no sample is ever more than one rollout old.
        """
        gathered = self._backend.gather([request for request in following[0] if not self._known_failure(request)])
        asked, self._stale = gathered if self._client else [], StaleOutputs([], [], 0)
        first = self._fresh = in_background(lambda: self._served(*fresh, suppressed), "fresh samples")

        def sample() -> list[Any]:
            wait([first])  # or the trainer, which needs those in this step, would wait behind all the next prompts
            return self._served(asked, following[1], suppressed)

        self._next = asked, in_background(sample, "next rollout")

    def take_fresh(self) -> list[Any]:
        """Return the outputs of the fresh batch that `start_next` began, on all ranks. Collective.

        After a server fault they are failures. The next rollout then fails too, and is recovered when it is due.
        """
        outputs = self._backend.gather(self._fresh.result())  # the client has the deadlines
        self._backend.raise_together(self._error)
        return outputs

    def _await_next(self) -> bool:
        """Wait for the rollout in the background, if any, and return whether it ended in a recovery. Collective.

        That rollout is then dropped, and its rows are sampled when they come up.
        """
        if self._next is None:
            return False
        (requests, running), self._next = self._next, None
        with self._backend.phase("rollout"):
            outputs = running.result()  # the client has the deadlines
            if self._recovered_from(outputs):
                return True
        self._stale = StaleOutputs(requests, outputs, self.version)
        return False

    def _served(
        self, requests: list[Any], config: "RequestConfig", suppressed: list[int], on_finished: OnFinished = len
    ) -> list[Any]:
        """Generate on the servers. Nothing is raised, since the other ranks await the outputs.

        They learn of a server fault from the failed outputs. Any other error is kept for `from_server` to raise.
        """
        if not (self._client and requests):
            return []
        try:
            return self._client.generate(requests, config, suppressed, on_finished)
        except OmniGRPOError as error:
            if not isinstance(error, ServerFault):
                self._error = error
            return [failed_output(RowFailure("server", str(error))) for _ in requests]

    def _colocated(self, requests: list[Any], config: "RequestConfig", suppressed: list[int]) -> list[Any]:
        backend, self._engine.suppressed_token_ids = self._backend, suppressed
        if config.seed is not None:  # ms-swift seeds the ranks that share an engine alike, but so too every rollout
            place = backend.step, backend.training  # counted from here, so that a resumed run draws the same seeds
            self._batches[place] += 1
            fresh = random.Random(f"{backend.args.seed} {place} {self._batches[place]} {config.seed}")
            config = replace(config, seed=fresh.getrandbits(48))
        may_leave = backend.args.vllm_tensor_parallel_size == 1  # ranks that share an engine must take the same steps
        waiting = backend.waiting if may_leave else backend.tick
        generation = Generation(self._engine, backend.settings, lambda _: waiting())
        added = generation.add(requests, config)
        try:
            generation.run()
            return outputs_of(added)
        except ServerFault as fault:
            if not (may_leave and backend.preempted):
                raise
            return [failed_output(RowFailure("server", str(fault))) for _ in requests]

    def from_server(self, stock_rollout: Callable[[], list[Any]]) -> list[Any]:
        """Repeat a rollout, on all ranks, until it finishes without a server fault."""
        if self._await_next():
            self.sync()
        while self._recovered_from(outputs := stock_rollout()):
            self.sync()
        self._succeeded()
        return outputs

    def _succeeded(self) -> None:
        self._in_a_row = 0
        self._backend.log({"omni/recoveries": self._recoveries})

    def _recovered_from(self, outputs: list[Any]) -> bool:
        """Reconnect if any rank's outputs show a server fault, and return whether they did. Collective."""
        self._backend.raise_together(self._error)
        faults = [f.reason for f in map(failure_of, outputs) if f and f.kind == "server"]
        if faults := self._backend.gather(faults[:1]):
            with self._backend.phase("recovery"):
                self._reconnect("rollout", ServerFault(faults[0]))
        return bool(faults)

    def require_all(self, requests: list[Any], outputs: list[Any]) -> None:
        """Raise on all ranks if any request got no completion.

        This is for multi-turn rollouts that cannot be cut into groups, where a failure must not reach the scheduler.
        """
        self._backend.stop_if_preempted()
        index, failure = next(((i, f) for i, f in enumerate(map(failure_of, outputs)) if f), (0, None))
        row = describe(vars(requests[index])) if failure and len(requests) == len(outputs) else "a row"
        error = DataError(f"In a multi-turn rollout, {row} got no completion: {failure.reason}") if failure else None
        self._backend.raise_together(error)

    def _reconnect(self, phase: str, fault: ServerFault) -> None:
        """Wait until the servers are connected again, or else save the run and raise. Collective."""
        backend, started = self._backend, time.monotonic()
        step = backend.step
        cause = f"In phase {phase} of step {step + 1}, {fault}"
        if isinstance(fault, CollectiveStuck):
            raise RecoveryFailed(f"{cause}. This device can save nothing; resume from the last checkpoint.") from fault
        backend.stop_if_preempted()
        backend.events.record("fault", step=step, phase=phase, cause=str(fault))
        self._in_a_row += 1
        try:
            if self._in_a_row > backend.settings.max_recoveries:
                raise RecoveryFailed(f"It has failed {self._in_a_row} times in a row (OMNI_GRPO_MAX_RECOVERIES)")
            logger.warning(
                f"{cause}\nWaiting up to {backend.settings.recovery_timeout:g} s for it to return. "
                "`omni-grpo serve` restarts by itself; restart a plain `swift rollout` by hand."
            )
            backend.together(self._client.reconnect if self._client else object)
        except (RecoveryFailed, ConfigError, ServerFault) as failure:  # ConfigError: it came back with other settings
            backend.stop_if_preempted()
            checkpoint = backend.save()
            backend.events.record("gave_up", step=step, cause=str(failure), checkpoint=checkpoint)
            resume = how_to_resume(checkpoint) if checkpoint else "No step had finished"
            raise RecoveryFailed(f"{cause}\n{failure}\n{resume}") from fault
        self._recoveries += 1
        backend.events.record("reconnected", step=step, seconds=round(time.monotonic() - started, 1))
        logger.info("The server is back. Sending all weights again.")
        self._weights.invalidate()
