"""Renames weights for a vLLM that serves adapters, which wraps its layers and expects the wrappers' names."""

from collections.abc import Callable, Iterable, Iterator

from swift_omni_grpo.models import ModelSpec
from swift_omni_grpo.utils.upstream import resolve
from swift_omni_grpo.weight_sync.buckets import Named


def as_base_layers(tensors: Iterable[Named], vllm_names: Callable[[], set[str]], spec: ModelSpec) -> Iterator[Named]:
    """Yield `tensors` under the names of vLLM's LoRA wrappers.

    It is lazy because `vllm_names` may ask the server, and a fault there must be raised inside the sync.
    """
    names = vllm_names()
    rename = resolve("swift.rlhf_trainers.utils:add_base_layer_suffix_by_param_names")
    yield from rename(tensors, names | set(map(spec.checkpoint_name, names)))
