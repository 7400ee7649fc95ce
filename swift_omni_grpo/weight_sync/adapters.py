"""Supports a vLLM that serves LoRA adapters: renames the base weights for it, and checks the adapter that it holds.

In half precision, one stale layer of an adapter moves the log-probs by less than rounding does.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from swift_omni_grpo.errors import SyncError
from swift_omni_grpo.models import ModelSpec
from swift_omni_grpo.utils.upstream import resolve
from swift_omni_grpo.weight_sync.buckets import Named, listed

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

_REMEDY = "Use --vllm_enable_lora false, which merges it."


def as_base_layers(tensors: Iterable[Named], vllm_names: Callable[[], set[str]], spec: ModelSpec) -> Iterator[Named]:
    """Yield `tensors` under the names of vLLM's LoRA wrappers.

    It is lazy because `vllm_names` may ask the server, and a fault there must be raised inside the sync.
    """
    names = vllm_names()
    rename = resolve("swift.rlhf_trainers.utils:add_base_layer_suffix_by_param_names")
    yield from rename(tensors, names | set(map(spec.checkpoint_name, names)))


def squared_norm(worker: "WorkerBase", tensors: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> float:
    """Return the squared norm that an adapter will have in vLLM, which rounds it and folds the scale into B."""
    dtype, rank = worker.vllm_config.lora_config.lora_dtype, config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    factors = {"lora_A": 1, "lora_B": scale, "lora_embedding_A": 1, "lora_embedding_B": scale}
    parts = ((tensor, part) for name, tensor in tensors.items() for part in name.split(".") if part in factors)
    return _squares(tensor.to(dtype) * factors[part] for tensor, part in parts)


def require_served(worker: "WorkerBase", adapter_id: int, sent: float) -> None:
    """Raise unless the worker has a layer for each part of the adapter, and holds values of the `sent` squared norm."""
    manager = worker.model_runner.lora_manager._adapter_manager
    if (adapter := manager.get_adapter(adapter_id)) is None:
        raise SyncError(f"vLLM did not take the LoRA adapter. {_REMEDY}")
    if unserved := sorted(set(adapter.loras) - set(manager.modules)):
        raise SyncError(f"vLLM would ignore the adapter on {listed(unserved)}. {_REMEDY}")
    if any(".experts" in name for name in adapter.loras):  # which vLLM may copy or drop as it stacks them
        return
    held = _squares(tree_leaves([(layer.lora_a, layer.lora_b) for layer in adapter.loras.values()]))
    if not math.isclose(held, sent, rel_tol=1e-9):
        raise SyncError(f"vLLM holds another adapter than it was sent: a squared norm of {held}, not {sent}. {_REMEDY}")


def _squares(tensors: Iterable[torch.Tensor | None]) -> float:
    return sum(tensor.double().square().sum().item() for tensor in tensors if tensor is not None)
