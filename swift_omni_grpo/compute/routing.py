"""Routing replay: each token goes to the experts that vLLM chose, with the weights that our own router gives them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.errors import ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

UNROUTED = -1  # vLLM never read this token, so the router decides
_PASS = "replayed_pass"  # the keyword that takes the routed experts to each layer, in a recomputation too


@dataclass
class _Pass:
    routed_experts: torch.Tensor  # (tokens, layers, top k)
    differs: torch.Tensor | None = None  # by token: some layer's router would choose otherwise


class Routers:
    """Hooks a language model's MoE routers to compare their choices with vLLM's and, if `replays`, to use vLLM's."""

    def __init__(self, language_model: "PreTrainedModel", *, replays: bool) -> None:
        self._model, self._replays = language_model, replays
        self._now: _Pass | None = None
        self._counts: Any = torch.zeros(2)
        self._proven = False
        self.layers: list[int] = []
        for index, layer in enumerate(language_model.layers):
            for router in filter(_is_router, layer.modules()):
                self.layers.append(index)
                router.register_forward_hook(functools.partial(self._route, index))
                # Within any wrapper, so that a recomputation comes by again.
                holder = next(module for module in layer.modules() if "mlp" in module._modules)
                holder.register_forward_pre_hook(self._enter, with_kwargs=True)
        if replays and not self.layers:
            raise ConfigError(
                "OMNI_GRPO_ROUTING_REPLAY found no router in this model. It needs a mixture of experts, and "
                "transformers 5. Unset it."
            )

    @contextlib.contextmanager
    def following(self, routed_experts: torch.Tensor) -> Iterator[None]:
        """Apply vLLM's `routed_experts`, of shape (rows, tokens, layers, top k), to the forward pass in the context."""
        one = _Pass(routed_experts.flatten(0, 1))

        def add_keyword(_module: torch.nn.Module, arguments: tuple[object, ...], options: dict[str, Any]) -> Any:
            return arguments, options | {_PASS: one}

        with self._model.register_forward_pre_hook(add_keyword, with_kwargs=True):
            yield
        if one.differs is not None:
            counts = torch.stack([one.differs.sum(), (one.routed_experts[:, 0, 0] != UNROUTED).sum()])
            self._counts = counts + self._counts.to(counts.device)

    def take_share(self) -> float | None:
        """Return the share of tokens since the last call that some layer's router would have sent to other experts."""
        (differing, tokens), self._counts = self._counts.tolist(), torch.zeros(2)
        return differing / tokens if tokens else None

    def _enter(self, _layer: torch.nn.Module, arguments: tuple[object, ...], options: dict[str, Any]) -> Any:
        self._now = options.get(_PASS)
        return arguments, {name: value for name, value in options.items() if name != _PASS}

    def _route(self, index: int, router: torch.nn.Module, _inputs: object, output: tuple[torch.Tensor, ...]) -> Any:
        if (now := self._now) is None:
            return None
        logits, weights, own = output
        given = now.routed_experts[:, index].to(own.device, own.dtype)
        chosen = torch.where(given == UNROUTED, own, given)
        differs = (chosen.sort().values != own.sort().values).any(1).to(now.routed_experts.device)
        now.differs = differs if now.differs is None else now.differs | differs
        if not self._replays:
            return None
        if not self._proven:
            with torch.no_grad():  # a recomputation must save the same tensors
                self._proven = torch.allclose(_weights(router, logits, own), weights.float(), atol=1e-2)
            if not self._proven:
                raise ConfigError(
                    f"OMNI_GRPO_ROUTING_REPLAY knows softmax routers only, and {type(router).__name__} weighs its "
                    "experts in another way. Unset it."
                )
        return logits, _weights(router, logits, chosen).to(weights.dtype), chosen


def _is_router(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("TopKRouter")


def _weights(router: torch.nn.Module, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, chosen).softmax(1, torch.float32)
    return logits.softmax(1, torch.float32).gather(1, chosen)
