"""Finds out which tensors a model's `load_weights` really copied into its parameters.

vLLM's loaders skip names that they do not know, and some list such names as loaded, so their word is not enough.
"""

import bisect
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swift_omni_grpo.weight_sync.buckets import Named

_SAMPLED = 16  # elements along each dimension
_Key = tuple[torch.device, int]
# Most of a load's operations, and none of them ever copies.
_VIEWS = {getattr(torch.ops.aten, name) for name in ("alias", "detach", "narrow", "select", "slice", "split", "unbind")}
_OVERWRITES = {torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_}  # which do not read their target


def _key(tensor: torch.Tensor) -> _Key:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class LoadTracer(TorchDispatchMode):
    """Follows the data of `sources` through every torch operation, to the parameters of `model`."""

    def __init__(self, model: torch.nn.Module, sources: list[Named]) -> None:
        super().__init__()
        self.loaded: set[str] = set()  # of the sources
        self.written: set[str] = set()  # of the parameters
        # By parameter: a view of a few of the elements that were last loaded, and a copy of them.
        self.samples: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._parameters = {_key(p): name for name, p in model.named_parameters() if p.numel()}
        # Sources share a buffer, so they are told apart by address.
        self._spans: dict[_Key, list[tuple[int, int, str]]] = {}
        for name, tensor in sources:
            first = tensor.data_ptr()
            extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            bisect.insort(
                self._spans.setdefault(_key(tensor), []), (first, first + extent * tensor.element_size(), name)
            )
        self._derived: dict[_Key, set[str]] = {}
        self._scalars: set[str] = set()

    def _origins(self, tensor: torch.Tensor) -> set[str]:
        key = _key(tensor)
        if key not in self._spans:
            return self._derived.get(key, set())
        spans, address = self._spans[key], tensor.data_ptr()
        end = bisect.bisect(spans, (address + 1,))
        start = bisect.bisect(spans, spans[end - 1][:1]) if end else 0  # tied weights begin at one address
        return {name for _, last, name in spans[start:end] if address <= last}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _VIEWS:
            return result
        inputs = _tensors(args)
        outputs = _tensors(result)
        mutates = func._schema.is_mutable
        if not mutates and outputs and {_key(t) for t in outputs} <= {_key(t) for t in inputs}:
            return result  # a view
        read = inputs[1:] if func.overloadpacket in _OVERWRITES else inputs
        origins = {name for tensor in read for name in self._origins(tensor)}
        if not outputs:
            self._scalars = origins  # one-element tensors are loaded by item(), then fill_()
        elif func.overloadpacket is torch.ops.aten.fill_:
            origins, self._scalars = origins | self._scalars, set()
        for output in outputs:
            key = _key(output)
            if key not in self._parameters:
                # A new tensor clears what a freed one left at its address. A part of an old one adds to the rest.
                self._derived[key] = origins | (self._derived.get(key, set()) if mutates else set())
            elif origins:
                self.loaded |= origins
                self.written.add(self._parameters[key])
                self._derived[key] = origins  # some loaders go on to transform a parameter in place
                some = output.detach()[tuple(slice(None, None, max(size // _SAMPLED, 1)) for size in output.shape)]
                self.samples[self._parameters[key]] = some, some.clone()
        return result
