"""Computes chunked log-probs and entropies from hidden states, without ever holding the full logits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

SUPPRESSED_LOGIT = -1e4  # no probability, yet finite, so that the entropy is too
_LOGITS = 2**22  # in one slice on a CPU, where that suits the caches. A GPU takes 16 times as many
Forward = Callable[[torch.Tensor], torch.Tensor]  # an LM head's own, from hidden states to logits


@dataclass(frozen=True)
class Head:
    """Turns a model's hidden states into the policy's log-probs, given its temperature and suppressed tokens."""

    temperature: float = 1.0
    suppressed: Sequence[int] = ()
    first: int = 0  # the token id of the weight's first row
    ranks: Any = None  # the process group over which the vocabulary is split, if it is

    def of_shard(self, first: int, ranks: Any) -> "Head":
        """Return the head for one rank's shard of the vocabulary, whose gradient of `hidden` is that shard's share."""
        return replace(self, first=first, ranks=ranks if ranks.size() > 1 else None)

    def log_probs(
        self, lm_head: torch.nn.Module, forward: Forward, hidden: torch.Tensor, targets: torch.Tensor, entropy: bool
    ) -> torch.Tensor:
        """Return the targets' log-probs as (1, targets), or with `entropy` as (2, targets) with the entropies below.

        `hidden` is (targets, hidden size), and holds the state of the token before each target.
        """
        if type(lm_head) is not torch.nn.Linear:  # it has an adapter, say, so only its own forward will do
            logps = self._suppress(forward(hidden).float() / self.temperature).log_softmax(1)
            rows = [logps.gather(1, targets.to(logps.device)[:, None])[:, 0]]
            return torch.stack([*rows, -(logps.detach().exp() * logps.detach()).sum(1)] if entropy else rows)
        return self.chunked(hidden, lm_head.weight, lm_head.bias, targets, entropy)

    def chunked(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: Any, targets: torch.Tensor, entropy: bool
    ) -> torch.Tensor:
        """Return what `log_probs` does, for a linear head with this `weight` and `bias`."""
        device = weight.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
        return _Chunked.apply(hidden.to(device, dtype), weight, bias, targets.to(device) - self.first, self, entropy)

    @torch.no_grad()
    def logits(self, forward: Forward, hidden: torch.Tensor) -> torch.Tensor:
        """Return the whole logits of a few `hidden` states, as (tokens, vocabulary), before the temperature."""
        return self._suppress(forward(hidden))

    def _suppress(self, values: torch.Tensor, first: int = 0, fill: float = SUPPRESSED_LOGIT) -> torch.Tensor:
        """Set the suppressed tokens' columns to `fill`, in place. Column 0 of `values` is the weight's row `first`."""
        first += self.first
        for token in self.suppressed:
            if first <= token < first + values.shape[1]:
                values[:, token - first] = fill
        return values

    def _slices(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield each chunk of the vocabulary with its fp32 logits over the temperature, as (targets, chunk)."""
        budget = _LOGITS if hidden.device.type == "cpu" else 16 * _LOGITS
        width = max(budget // max(len(hidden), 1) // 128, 1) * 128
        for first in range(0, len(weight), width):
            part = slice(first, first + width)
            offsets = None if bias is None else bias[part].to(hidden.dtype)
            logits = functional.linear(hidden, weight[part].to(hidden.dtype), offsets).float()
            yield part, self._suppress(logits.div_(self.temperature), first)


def _find(targets: torch.Tensor, part: slice, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's column in this chunk, as (targets, 1), and whether it lies in the chunk, as (targets,)."""
    columns = (targets - part.start).clamp(0, logits.shape[1] - 1)
    return columns[:, None], columns + part.start == targets


class _Chunked(torch.autograd.Function):
    """Computes log-probs one vocabulary chunk at a time, and recomputes each chunk in the backward pass.

    Entropies get no gradient, since ms-swift only logs them and masks with them.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        targets: torch.Tensor,
        head: Head,
        entropy: bool,
    ) -> torch.Tensor:
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # Sums are kept relative to the largest logit so far: one log-sum-exp would round at the logits' size.
        peak = torch.full_like(chosen, SUPPRESSED_LOGIT)
        mass, weighted = torch.zeros_like(chosen), torch.zeros_like(chosen)
        for part, logits in head._slices(hidden, weight, bias):
            columns, here = _find(targets, part, logits)
            chosen = torch.where(here, logits.gather(1, columns)[:, 0], chosen)
            before, peak = peak, torch.maximum(peak, logits.amax(1))
            shares, shift = logits.sub_(peak[:, None]).exp(), before - peak
            if entropy:
                weighted = (weighted + mass * shift) * shift.exp() + (shares * logits).sum(1)
            mass = mass * shift.exp() + shares.sum(1)
        if head.ranks is not None:
            own, peak = peak, peak.clone()
            torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX, head.ranks)
            shift = own - peak
            sums = torch.stack([chosen, mass * shift.exp(), (weighted + mass * shift) * shift.exp()])
            torch.distributed.all_reduce(sums, group=head.ranks)
            chosen, mass, weighted = sums
        context.save_for_backward(hidden, weight, bias, targets, peak, mass)
        context.head, logps = head, chosen - peak - mass.log()
        return torch.stack([logps, mass.log() - weighted / mass] if entropy else [logps])

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[Any, ...]:
        (hidden, weight, bias, targets, peak, mass), head = context.saved_tensors, context.head
        scale = gradients[0] / head.temperature
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if context.needs_input_grad[2] else None
        for part, logits in head._slices(hidden, weight, bias):
            columns, here = _find(targets, part, logits)
            of_logits = logits.sub_(peak[:, None]).exp_().mul_((-scale / mass)[:, None])
            of_logits.scatter_add_(1, columns, (scale * here)[:, None])
            of_logits = head._suppress(of_logits, part.start, 0).to(hidden.dtype)
            of_hidden += of_logits @ weight[part].to(hidden.dtype)
            if of_weight is not None:
                of_weight[part] = of_logits.T @ hidden
            if of_bias is not None:
                of_bias[part] = of_logits.sum(0)
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None, None
