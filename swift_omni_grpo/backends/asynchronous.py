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
from swift_omni_grpo.records import OmniSample, failure_of

_FRESH_TOKENS = 32  # of each completion for the mismatch check. The next rollout waits for them


class AsyncMixin(GuardedMixin):
    """Starts each training rollout one rollout early, and keeps the mismatch check alive with a few fresh samples."""

    _fresh_prompt: OmniSample | None = None  # whose completions the mismatch check gets in this rollout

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
        """Have the weights that vLLM now holds sample for their own check, and then the next rollout. Collective.

        `asked` are this rollout's samples as they were sent, and `samples` as they came back.
        """
        backend = self.backend
        if not (backend.is_async and backend.training):
            return
        versions = backend.gather([sample.weights_version or 0 for sample in samples])
        backend.log({"omni/staleness": backend.step - statistics.fmean(versions)})
        answered = {sample.request_id for sample in samples}
        prompts = [sample for sample in asked if sample.request_id in answered]
        # If every row was replaced, a replacement's prompt is what is left without its only turn.
        prompts += [OmniSample.from_row(one.as_row()) for one in samples[:1] if not one.by_scheduler]
        prompts = backend.gather(prompts[:1])  # all replicas get the same, so that vLLM prefills only one more
        self._fresh_prompt = prompts[0] if prompts and backend.whole_groups and self.parity.can_measure else None
        if not self.dynamic_sample:
            self._start_next_rollout()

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
        (size, _, replicas), config = self._fresh_layout(), self.request_config
        prompts = [self._fresh_prompt] * size * replicas if self._fresh_prompt else []
        fresh = self._requests(prompts), replace(config, max_tokens=min(config.max_tokens, _FRESH_TOKENS))
        with self.backend.phase("rollout"):
            self.rollouts.start_next(fresh, (self._requests(samples), config), self.placeholders.ids)

    def _check_sampler(self) -> None:
        """Run the mismatch check on the fresh samples. Call it once a rollout, before its update. Collective."""
        backend, prompt, (size, replica, replicas) = self.backend, self._fresh_prompt, self._fresh_layout()
        if not (backend.is_async and backend.training and self.parity.can_measure):
            return
        with backend.phase("rollout"):
            outputs = self.rollouts.take_fresh()
        if prompt is None or len(outputs) != size * replicas or any(map(failure_of, outputs)):
            return self.parity.lacks_fresh_samples()
        samples = []
        with backend.phase("decode"), self._template_context(self.template):
            for output in outputs[replica * size :][:size]:
                samples.append(sample := deepcopy(prompt))
                sample.apply_rollout_output(rollout_output=output)
                sample.encoded = encode_sample(sample, self.template)
                sample.encoded.pop("_extra_kwargs", None)
        with self.parity.on_fresh_samples():
            self._check_fresh(samples)

    def _requests(self, samples: list[OmniSample]) -> list[Any]:
        return [replace(request, uuid=f"chatcmpl-{uuid.uuid4().hex}") for request in self.samples2requests(samples)]
