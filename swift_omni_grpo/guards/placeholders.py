"""Suppresses media tokens in the policy's distribution, both in sampling and in scoring."""

import contextlib
from typing import TYPE_CHECKING

import torch

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.compute.head import SUPPRESSED_LOGIT
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.upstream import logger

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Placeholders:
    """Holds the ids of the suppressed tokens, the media placeholders and their markers, and masks their logits."""

    def __init__(self, backend: Backend, *, liger: bool) -> None:
        template, suppresses = backend.template, backend.settings.bar_placeholders
        ids = spec_of(template).media_token_ids(template.processor).values() if suppresses else ()
        # Some placeholders lie beyond the head, which then cannot sample them.
        self.ids = sorted({token for token in ids if token < template.config.get_text_config().vocab_size})
        self._scored, self._device = bool(self.ids) and not liger, backend.device
        if self.ids and liger:
            logger.warning("Liger makes its own logits: media tokens are suppressed in sampling, but not in scoring.")

    def suppressed_in(
        self, model: "PreTrainedModel", *, scoring: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the LM head of `model` gives the suppressed tokens no probability."""
        if not (self._scored if scoring else self.ids) or not spec_of(model).media_roles:  # a teacher may have none
            return contextlib.nullcontext()
        head, ids = spec_of(model).head(model), torch.tensor(self.ids, device=self._device)
        return head.register_forward_hook(lambda _, __, out: out.index_fill_(-1, ids.to(out.device), SUPPRESSED_LOGIT))

    def suppress_in_shard(self, logits: torch.Tensor, shard: int) -> None:
        """Suppress the tokens in place, in one of the vocabulary's equal shards. `logits` is (..., shard size)."""
        size = logits.shape[-1]
        if own := [token - shard * size for token in self.ids if token // size == shard]:
            logits.index_fill_(-1, torch.tensor(own, device=logits.device), SUPPRESSED_LOGIT)

    def masked(self, logps: torch.Tensor, completion_mask: torch.Tensor) -> torch.Tensor:
        """Return `logps`, of shape (rows, tokens), with zeros outside the completions.

        A longer prompt's placeholders are scored too and masked later, and in bf16 their ratio could overflow first.
        """
        return logps.masked_fill(~completion_mask, 0) if self._scored else logps
