"""The trainer's end of a weight sync, which decides how much to send and gives all ranks the same outcome."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.weight_sync import adapters
from swift_omni_grpo.weight_sync.buckets import Named
from swift_omni_grpo.weight_sync.formats import unfit_format
from swift_omni_grpo.weight_sync.loading import ModelUpdate

if TYPE_CHECKING:
    from swift.infer_engine import GRPOVllmEngine
    from swift.rlhf_trainers.utils import TensorLoRARequest


class ColocatedEngine:
    """Gives the vLLM engine in this process the `begin`, `send` and `commit` of a server's client."""

    def __init__(self, engine: "GRPOVllmEngine", backend: Backend) -> None:
        self._engine, self._backend = engine, backend
        self._worker = engine.engine.model_executor.driver_worker.worker
        self.quantizations = [engine.engine.model_config.quantization]
        self._adapter: tuple[int, float] | None = None  # the id and the squared norm of one that this sync has sent
        if backend.settings.weight_receipts:  # ms-swift hands an adapter to vLLM itself
            engine.engine.add_lora = functools.partial(self._add_adapter, engine.engine.add_lora)

    def _add_adapter(self, add: Callable[[Any], bool], request: "TensorLoRARequest") -> bool:
        sent = adapters.squared_norm(self._worker, request.lora_tensors, request.peft_config)
        self._adapter = request.lora_int_id, sent
        return add(request)

    def begin(self, full: bool) -> None:
        engine, device, load_reports = self._engine, self._backend.device, self._backend.settings.weight_receipts
        self._update = ModelUpdate(
            engine.inner_model, engine.engine.vllm_config, device, full=full, load_reports=load_reports
        )

    def send(self, tensors: list[Named], adapter: None = None) -> None:
        self._update.load(tensors)

    def commit(self, step: int) -> None:
        self._update.finish()
        adapter, self._adapter = self._adapter, None
        if adapter:
            adapters.require_served(self._worker, *adapter)


class WeightSync:
    """Sends the trainer's weights to vLLM: all of them at first, and later only what training changes if it can."""

    def __init__(self, backend: Backend, target: Any) -> None:
        """Sync to `target`, a server's client or a ColocatedEngine, or None on a rank that only joins the gathers."""
        self._backend, self._target = backend, target
        self._needs_everything = True
        self._error: OmniGRPOError | None = None
        self._bytes = 0

    def invalidate(self) -> None:
        """Make the next sync send all weights, including LoRA's base weights."""
        self._needs_everything = True

    def push(self) -> dict[str, float]:
        """Run one sync on all ranks, and return its metrics. An error is raised on all of them."""
        backend, started = self._backend, time.perf_counter()
        partial = backend.settings.partial_sync or backend.syncs_adapter
        full = self._needs_everything or backend.args.sleep_level == 2 or not partial
        self._error, self._bytes, self._needs_everything = None, 0, True
        self._attempt(self._require_same_format)
        self._attempt(lambda: self._target.begin(full))
        lost = backend.export_weights(lambda *part: self._attempt(lambda: self._send(*part)), full)
        self._attempt(lambda: self._target.commit(backend.step))
        backend.raise_together(self._error)
        self._needs_everything = False
        metrics = {"omni/sync_bytes": self._bytes, "omni/sync_seconds": time.perf_counter() - started}
        shares = [share for share in backend.gather([lost]) if share is not None]  # ranks may hold different layers
        return metrics | ({"omni/lora_rounded_away": sum(shares) / len(shares)} if shares else {})

    def _require_same_format(self) -> None:
        for served in self._target.quantizations:
            if problem := unfit_format(served, self._backend.template.model_info, self._backend.args):
                raise ConfigError(problem)

    def _send(self, tensors: Iterable[Named], adapter: dict[str, Any] | None) -> None:
        tensors = list(tensors)
        self._bytes += sum(tensor.nbytes for _, tensor in tensors)
        self._target.send(tensors, adapter)

    def _attempt(self, action: Callable[[], None]) -> None:
        """Run `action` if this rank has a target and no error yet, and hold its error until the sync ends.

        Under ZeRO-3 the other ranks still need this one for their gathers.
        """
        if self._target is not None and self._error is None:
            try:
                action()
            except OmniGRPOError as error:
                self._error = error
