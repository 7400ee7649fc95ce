"""The receiving end of a weight sync, which runs in each vLLM worker of a server."""

import functools
import gc
import os
from typing import TYPE_CHECKING, Any

import torch
from swift.pipelines.infer import rollout
from vllm.distributed.parallel_state import get_world_group

from swift_omni_grpo.errors import ServerFault, SyncError
from swift_omni_grpo.utils.deadline import within
from swift_omni_grpo.utils.stacks import answer_stack_requests
from swift_omni_grpo.weight_sync import adapters, buckets
from swift_omni_grpo.weight_sync.link import Link, abort_communicator, rendezvous
from swift_omni_grpo.weight_sync.loading import ModelUpdate

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


class Receiver:
    """Receives weight updates in one vLLM worker: `begin`, then `bucket` for each bucket, then `commit`."""

    def __init__(self, worker: "WorkerBase") -> None:
        self._worker = worker
        self._link: Link | None = None
        self._update: ModelUpdate | None = None
        self._load_reports = True
        self._arrived: list[int] = []
        parallel = worker.vllm_config.parallel_config
        replica = getattr(parallel, "data_parallel_index", 0) or int(os.environ.get("SWIFT_ROLLOUT_DP_RANK", "0"))
        self.rank = replica * parallel.tensor_parallel_size + get_world_group().rank % parallel.tensor_parallel_size
        answer_stack_requests()

    def identify(self) -> int:
        return os.getpid()

    def stock(self, method: str, args: list[Any]) -> Any:
        """Call a method of the worker itself, such as one that ms-swift's extension adds."""
        return getattr(self._worker, method)(*args)

    def open_stock_link(self, host: str, port: int, world_size: int, timeout: float) -> None:
        """Answer the handshake that `swift rlhf` makes before it loads plugins, with a deadline."""
        self.close_links()
        device = self._worker.device
        group = rendezvous(host, port, self.rank, world_size, timeout)
        if device.type != "cpu":
            connect = functools.partial(rollout.PyNcclCommunicator, group, device)
            self._worker.communicator = within(timeout, "NCCL's set-up", connect)
            self._worker.client_rank = world_size - 1

    def open_link(self, host: str, port: int, world_size: int, timeout: float) -> None:
        self._link = Link(host, port, self.rank, world_size, self._worker.device, timeout)

    def close_links(self) -> None:
        if self._link is not None:
            self._link.close()
        abort_communicator(self._worker.communicator)
        self._link = self._update = None
        self._worker.close_communicator()
        gc.collect()  # the sync port closes with its store, which an old error's traceback may still hold

    def begin(self, full: bool, load_reports: bool) -> None:
        worker = self._worker
        self._load_reports, self._arrived = load_reports, []
        self._update = ModelUpdate(
            worker.get_model(), worker.vllm_config, worker.device, full=full, load_reports=load_reports
        )

    def bucket(self, index: int, entries: list[buckets.Entry], adapter: dict[str, Any] | None, timeout: float) -> int:
        """Receive and load one bucket, and return its number of tensors. `adapter` is a LoRA bucket's peft config."""
        update = self._take_update()
        if self._link is None:
            raise ServerFault("This worker has no weight link")
        buffer = torch.empty(buckets.buffer_size(entries), dtype=torch.uint8, device=self._link.device)
        self._link.broadcast(buffer, timeout)
        if self._load_reports:
            buckets.verify(entries, buffer)
        tensors = buckets.unpack(entries, buffer)
        if adapter is None:
            update.load(tensors)
        else:
            self._load_adapter(adapter, dict(tensors))
        self._arrived.append(index)
        self._update = update
        return len(tensors)

    def commit(self, manifest: list[str]) -> None:
        """Check that every bucket arrived, and finish the update. `manifest` names the first tensor of each bucket."""
        update = self._take_update()
        for index, first in enumerate(manifest):
            if self._load_reports and index not in self._arrived:
                raise SyncError(f"Bucket {index + 1} of {len(manifest)}, which begins with {first}, never arrived.")
        update.finish()

    def _take_update(self) -> ModelUpdate:
        """Return the open update and close it, so that no commit can put it into service if the caller fails."""
        update, self._update = self._update, None
        if update is None:
            raise ServerFault("No weight update is open on this worker, or a part of it failed")
        return update

    def _load_adapter(self, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        worker, adapter_id = self._worker, rollout.VLLM_LORA_INT_ID
        request = rollout.TensorLoRARequest(
            rollout.VLLM_LORA_NAME, adapter_id, rollout.VLLM_LORA_PATH, peft_config=config, lora_tensors=tensors
        )
        sent = adapters.squared_norm(worker, tensors, config)  # first, since vLLM scales the tensors in place
        worker.remove_lora(adapter_id)
        if not worker.add_lora(request):
            raise SyncError("vLLM did not take the LoRA adapter. Use --vllm_enable_lora false, which merges it.")
        if self._load_reports:
            adapters.require_served(worker, adapter_id, sent)
