"""One sync, from the trainer's side: how much to send, and an outcome that all ranks share."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.weight_sync.buckets import Named
from swift_omni_grpo.weight_sync.loading import ModelUpdate


class ColocatedEngine:
    """The same three steps as a server's client, on the engine in this process."""

    def __init__(self, engine: Any, backend: Backend) -> None:
        self._engine, self._backend = engine, backend
        self.exclusive = contextlib.nullcontext()

    def begin(self, full: bool) -> None:
        engine, device, receipts = self._engine, self._backend.device, self._backend.settings.weight_receipts
        self._update = ModelUpdate(engine.inner_model, engine.engine.vllm_config, device, full=full, receipts=receipts)

    def send(self, tensors: list[Named], adapter: None = None) -> None:
        self._update.load(tensors)

    def commit(self, step: int) -> None:
        self._update.finish()


class WeightSync:
    def __init__(self, backend: Backend, target: Any) -> None:
        """`target` is a client or a ColocatedEngine. It is None on a rank that only joins the gathers."""
        self._backend, self._target = backend, target
        self._needs_everything = True
        self._error: OmniGRPOError | None = None
        self._bytes = 0

    def invalidate(self) -> None:
        """The next sync sends all weights, LoRA's base too."""
        self._needs_everything = True

    def push(self) -> dict[str, float]:
        """Run one sync on all ranks, and return its metrics. An error is raised on all of them."""
        backend, started = self._backend, time.perf_counter()
        partial = backend.settings.partial_sync or backend.syncs_adapter
        full = self._needs_everything or backend.args.sleep_level == 2 or not partial
        self._error, self._bytes, self._needs_everything = None, 0, True
        with self._target.exclusive if self._target else contextlib.nullcontext():
            self._attempt(lambda: self._target.begin(full))
            backend.export_weights(lambda *part: self._attempt(lambda: self._send(*part)), full)
            self._attempt(lambda: self._target.commit(backend.step))
        backend.raise_together(self._error)
        self._needs_everything = False
        return {"omni/sync_bytes": self._bytes, "omni/sync_seconds": time.perf_counter() - started}

    def _send(self, tensors: Iterable[Named], adapter: dict[str, Any] | None) -> None:
        tensors = list(tensors)
        self._bytes += sum(tensor.nbytes for _, tensor in tensors)
        self._target.send(tensors, adapter)

    def _attempt(self, action: Callable[[], None]) -> None:
        """An error waits for the end of the sync: under ZeRO-3 the other ranks still need this one to gather."""
        if self._target is not None and self._error is None:
            try:
                action()
            except OmniGRPOError as error:
                self._error = error
