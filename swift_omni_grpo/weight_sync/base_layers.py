"""A vLLM that serves adapters wraps its layers, and wants their weights under the wrappers' names."""

from collections.abc import Callable, Iterable, Iterator

from swift_omni_grpo.models import ModelSpec
from swift_omni_grpo.utils.upstream import resolve
from swift_omni_grpo.weight_sync.buckets import Named


def as_base_layers(tensors: Iterable[Named], vllm_names: Callable[[], set[str]], spec: ModelSpec) -> Iterator[Named]:
    """Lazy, since `vllm_names` may ask the server, whose fault is the sync's to handle."""
    names = vllm_names()
    rename = resolve("swift.rlhf_trainers.utils:add_base_layer_suffix_by_param_names")
    yield from rename(tensors, names | set(map(spec.checkpoint_name, names)))
