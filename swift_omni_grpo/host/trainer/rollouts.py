"""Everything between the trainer and vLLM: sync, generation, and what follows when either fails."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object

from swift_omni_grpo.errors import DataError, ServerFault
from swift_omni_grpo.host.trainer.groups import Groups
from swift_omni_grpo.host.trainer.parity import Parity
from swift_omni_grpo.host.trainer.ranks import raise_together
from swift_omni_grpo.host.trainer.recovery import Recovery
from swift_omni_grpo.host.trainer.weights import WeightSync
from swift_omni_grpo.host.vllm.failure import failed_output, failure_of
from swift_omni_grpo.host.vllm.generation import Generation
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.rows import RowFailure, describe, prompt_key


class Rollouts:
    def __init__(self, trainer: Any, settings: Settings, events: EventLog) -> None:
        self._trainer, self._settings = trainer, settings
        servers = trainer.vllm_client.servers if trainer.vllm_client else []
        dtypes = gather_object([server.description["dtype"] for server in servers])
        self.weights = WeightSync(trainer, settings)
        self.groups = Groups(trainer, settings, events)
        self.parity = Parity(trainer, settings, events, dtypes)
        self._recovery = Recovery(trainer, settings, events)

    def sync(self, stock_sync: Callable[[], None]) -> None:
        while True:
            try:
                with self._trainer.watchdog.phase("sync"):
                    self._trainer.record_metrics(self.weights.push(stock_sync))
                return
            except ServerFault as fault:
                self._reconnect("sync", fault)

    def generate(self, requests: list[Any], config: Any) -> list[Any]:
        """On rank 0 in server mode, on every rank in colocate mode. Failures come back as outputs."""
        trainer = self._trainer
        known = [self.groups.replacements.known.get(prompt_key(vars(request))) for request in requests]
        asked = [request for request, failure in zip(requests, known, strict=True) if failure is None]
        if trainer.vllm_mode == "server":
            outputs = trainer.vllm_client.generate(asked, config, trainer.placeholders.ids)
        else:
            trainer.engine.barred_token_ids = trainer.placeholders.ids
            outputs = self._colocated(asked, config)
        if len(asked) == len(requests):
            return outputs
        answers = iter(outputs)
        return [failed_output(failure) if failure else next(answers) for failure in known]

    def _colocated(self, requests: list[Any], config: Any) -> list[Any]:
        trainer = self._trainer
        may_leave = trainer.vllm_tensor_parallel_size == 1  # ranks that share an engine must take the same steps
        waiting = trainer.waiting if may_leave else trainer.watchdog.tick
        try:
            return Generation(trainer.engine, requests, config, self._settings, lambda *_: waiting()).run()
        except ServerFault as fault:
            if not (may_leave and trainer.preemption.requested):
                raise
            return [failed_output(RowFailure("server", str(fault))) for _ in requests]

    def from_server(self, stock_rollout: Callable[[], list[Any]]) -> list[Any]:
        """Repeat a rollout, on all ranks, until the server sees it through."""
        while True:
            outputs = stock_rollout()
            faults = [f.reason for f in map(failure_of, outputs) if f and f.kind == "server"]
            fault = next(iter(gather_object(faults[:1])), None)
            if fault is None:
                self._recovery.succeeded()
                self._trainer.record_metrics({"omni/recoveries": self._recovery.total})
                return outputs
            self._reconnect("rollout", ServerFault(fault))
            self._trainer._move_model_to_vllm(skip_async_check=True)

    def require_all(self, requests: list[Any], outputs: list[Any]) -> None:
        """For multi-turn rollouts that cannot be cut into groups, where a failure must not reach the scheduler."""
        self._trainer.preemption.check()
        index, failure = next(((i, f) for i, f in enumerate(map(failure_of, outputs)) if f), (0, None))
        row = describe(vars(requests[index])) if failure and len(requests) == len(outputs) else "a row"
        error = DataError(f"In a multi-turn rollout, {row} got no completion: {failure.reason}") if failure else None
        raise_together(error)

    def _reconnect(self, phase: str, fault: ServerFault) -> None:
        with self._trainer.watchdog.phase("recovery"):
            self._recovery.reconnect(phase, fault)
        self.weights.invalidate()
