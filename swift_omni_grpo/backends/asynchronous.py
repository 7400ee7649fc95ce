"""Gives both trainers --async_generate: the next rollout is sampled while this one is scored and trained on.

ms-swift's own version is switched off. It samples the first batch twice, and trains as if its samples were fresh.
"""

import statistics
import uuid
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from swift.rlhf_trainers.utils import encode_sample
from swift.utils import remove_response

from swift_omni_grpo.backends.mixin import GuardedMixin
from swift_omni_grpo.records import OmniSample

_FRESH_TOKENS = 32  # of each completion for the mismatch check. The trainer waits for them


class AsyncMixin(GuardedMixin):
    """Starts each training rollout one rollout early, and keeps the mismatch check alive with a few fresh samples."""

    def _next_samples(self) -> list[OmniSample]:
        """Return this rank's samples of the next training rollout, or none if that is unknown. Collective."""
        raise NotImplementedError

    def _fresh_layout(self) -> tuple[int, int, int]:
        """Return how many fresh samples a data-parallel replica scores, this rank's replica, and the replicas."""
        raise NotImplementedError

    def _check_fresh(self, samples: list[OmniSample]) -> None:
        """Run the policy over one micro-batch of encoded samples, and give it to the mismatch check. Collective."""
        raise NotImplementedError

    def _sample_ahead(self, asked: list[OmniSample], samples: list[OmniSample]) -> None:
        """Check the weights that vLLM now holds, and have them sample the next rollout. Collective.

        `asked` are this rollout's samples as they were sent, and `samples` as they came back.
        """
        backend = self.backend
        if not (backend.is_async and backend.training):
            return
        versions = backend.gather([sample.weights_version or 0 for sample in samples])
        backend.log({"omni/staleness": backend.step - statistics.fmean(versions)})
        answered = {sample.request_id for sample in samples}
        with self.parity.on_fresh_samples() as measures:
            fresh = self._fresh_samples([s for s in asked if s.request_id in answered]) if measures else []
            if not self.dynamic_sample:
                self._start_next_rollout()
            if fresh:
                self._check_fresh(fresh)
            elif measures:
                self.parity.lacks_fresh_samples()

    def _dynamic_sampling(self, samples: list[OmniSample], scores: torch.Tensor) -> Any:
        """Start the next rollout only after this one's resampling, which would otherwise wait for it."""
        kept = super()._dynamic_sampling(samples, scores)
        if self.backend.is_async:
            self._start_next_rollout()
        return kept

    def _start_next_rollout(self) -> None:
        samples = self._set_inputs_system(list(filter(self.media.is_usable, self._next_samples())))
        for sample in samples:
            remove_response(sample.messages)
        with self.backend.phase("rollout"):
            self.rollouts.start_next(self._requests(samples), self.request_config, self.placeholders.ids)

    def _fresh_samples(self, prompts: list[OmniSample]) -> list[OmniSample]:
        """Return this replica's short completions from the current weights, encoded, or none if there are none.

        All replicas get the same prompt, so that vLLM prefills only one more.
        """
        backend, (size, replica, replicas) = self.backend, self._fresh_layout()
        if not (prompts := backend.gather(prompts[:1])) or not backend.whole_groups:
            return []
        config = replace(self.request_config, max_tokens=min(self.request_config.max_tokens, _FRESH_TOKENS))
        with backend.phase("rollout"):
            outputs = self.rollouts.fresh(self._requests(prompts[:1] * size * replicas), config, self.placeholders.ids)
        samples = []
        with backend.phase("decode"), self._template_context(self.template):
            for output in outputs[replica * size :][:size]:
                samples.append(sample := deepcopy(prompts[0]))
                sample.apply_rollout_output(rollout_output=output)
                sample.encoded = encode_sample(sample, self.template)
                sample.encoded.pop("_extra_kwargs", None)
        return samples

    def _requests(self, samples: list[OmniSample]) -> list[Any]:
        return [replace(request, uuid=f"chatcmpl-{uuid.uuid4().hex}") for request in self.samples2requests(samples)]
