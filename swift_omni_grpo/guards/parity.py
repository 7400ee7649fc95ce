"""The checks that run on every rollout: vLLM and the trainer have equal tokens, and equal log-probs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ParityError
from swift_omni_grpo.guards.drift import FP32_LIMIT, HALF_PRECISION_LIMIT, DriftAlarm, Sampler
from swift_omni_grpo.guards.tokens import first_difference
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import MicroBatch, OmniSample
from swift_omni_grpo.utils.events import finite
from swift_omni_grpo.utils.host import logger
from swift_omni_grpo.utils.rows import describe, media_of

_PROBED_TOKENS = 256  # a rank and rollout, where the sampler's cuts must be redone on whole rows of logits


class Parity:
    def __init__(self, backend: Backend, config: Any, batches: int, *, exact: bool, whole_logits: bool) -> None:
        """`config` is the rollout's, and `batches` the micro-batches that a rank makes of it.

        `exact` is for fp32 on both sides without noise; `whole_logits` allows a probe.
        """
        self._backend, settings, args = backend, backend.settings, backend.args
        options = {name: getattr(config, name) for name in Sampler.__dataclass_fields__}
        self._sampler = Sampler(**{name: value for name, value in options.items() if value is not None})
        limit = settings.drift_limit or (FP32_LIMIT if exact else HALF_PRECISION_LIMIT)
        # async_generate samples from the last step's weights on purpose.
        self._alarm = None if args.async_generate else DriftAlarm(limit, settings.drift_patience)
        self._measures = args.use_vllm and settings.drift_alarm and self._can_measure(config, whole_logits)
        self._probed = max(4, _PROBED_TOKENS // batches)
        self._unchecked: Sequence[MicroBatch] = ()

    def _can_measure(self, config: Any, whole_logits: bool) -> bool:
        obstacle = None
        if config.structured_outputs_regex:
            obstacle = "--structured_outputs_regex"
        elif self._sampler.reshapes and not whole_logits:
            obstacle = "a penalty, top-k or top-p together with a split sequence or a server-side scheduler"
        if obstacle:
            logger.warning(f"The drift alarm is off: the trainer cannot reproduce vLLM's log-probs with {obstacle}.")
        return obstacle is None

    def places_to_probe(self, batch: MicroBatch) -> torch.Tensor | None:
        """The completion tokens whose whole logits this pass is to keep, as (row, column)."""
        if not (self._measures and self._sampler.reshapes and batch.awaits_policy):
            return None
        places = batch.computed_mask.nonzero()
        count = min(len(places), self._probed)
        return places[torch.linspace(0, len(places) - 1, count).long()]

    def check(self, batches: Sequence[MicroBatch]) -> None:
        """Without an old-policy pass, the log-probs wait for the training pass. That ends before the update too."""
        self._check_tokens(batches)
        if self._measures:
            for batch in batches:
                batch.awaits_policy = batch.policy_logps is None
            self._unchecked = batches
            self._check_once_scored()

    def check_scored(self, batches: Sequence[MicroBatch]) -> None:
        """After an old-policy pass. A pipeline has its log-probs on the last stage alone."""
        self._check_tokens(batches)
        if self._measures:
            self._check_drift(batches)

    def scored(self, batch: MicroBatch, logps: torch.Tensor) -> None:
        if self._measures and batch.awaits_policy:
            batch.policy_logps, batch.awaits_policy = logps.detach(), False
            self._check_once_scored()

    def _check_once_scored(self) -> None:
        if self._unchecked and not any(batch.awaits_policy for batch in self._unchecked):
            batches, self._unchecked = self._unchecked, ()
            self._check_drift(batches)

    def _check_tokens(self, batches: Sequence[MicroBatch]) -> None:
        if self._backend.settings.token_check:
            errors = (self._compare_tokens(sample) for batch in batches for sample in batch.samples)
            self._backend.raise_together(next(filter(None, errors), None))

    def _compare_tokens(self, sample: OmniSample) -> ParityError | None:
        if sample.rollout_prompt_ids is None:
            return None
        template = self._backend.template
        spell = template.tokenizer.convert_ids_to_tokens
        ours = sample.encoded["input_ids"]
        where = first_difference(ours, sample.rollout_prompt_ids, sample.response_token_ids, lambda t: spell(max(t, 0)))
        if where is None:
            return None
        row = sample.as_row()
        problem = f"vLLM and the trainer have different tokens for {describe(row)}: {where}"
        if not spec_of(template).reads_media and media_of(row):  # some models expand media only in the forward pass
            logger.warning_once(problem, hash_id="omni")
            return None
        return ParityError(f"{problem}\nGive both sides the same --template, --system, media settings and files.")

    def _check_drift(self, batches: Sequence[MicroBatch]) -> None:
        total, count, worst = 0.0, 0, (-1.0, "")
        for batch in batches:
            chunk, logps, probe, batch.probe = batch.samples, batch.policy_logps, batch.probe, None
            for sample in chunk:  # a NaN from vLLM arrives as None, for which ms-swift drops the whole batch's
                if any(None in turn for turn in sample.rollout_logprobs):
                    total, count, worst = math.nan, count + 1, (math.inf, describe(sample.as_row()))
            if logps is None or batch.rollout_per_token_logps is None or not batch.computed_mask.any():
                continue
            rows, columns = (batch.computed_mask.nonzero() if probe is None else probe[0]).unbind(1)
            ours = logps[rows, columns] if probe is None else self._resampled(batch, *probe)
            gaps = (ours.float() - batch.rollout_per_token_logps[rows, columns]).abs()
            total, count = total + gaps.sum().item(), count + len(gaps)
            gaps = gaps.nan_to_num(math.inf)
            worst = max(worst, (gaps.max().item(), describe(chunk[int(rows[gaps.argmax()])].as_row())))
        totals, counts, worsts = zip(*self._backend.gather([(total, count, worst)]), strict=True)
        if not sum(counts):
            return
        gap = sum(totals) / sum(counts)
        self._backend.log({"omni/logprob_gap": gap})
        if self._alarm and (warning := self._alarm.observe(gap, max(worsts)[1])):
            logger.warning(warning)
            self._backend.events.record("drift", step=self._backend.step, gap=finite(gap), row=max(worsts)[1])

    def _resampled(self, batch: MicroBatch, places: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The trainer's log-probs after vLLM's penalty and cuts."""
        ordinals = (batch.completion_mask.cumsum(1) - 1)[places[:, 0], places[:, 1]].tolist()
        labelled = [[i for i, label in enumerate(s.encoded["labels"]) if label != -100] for s in batch.samples]
        histories, tokens = [], []
        for row, ordinal in zip(places[:, 0].tolist(), ordinals, strict=True):
            ids, at = batch.samples[row].encoded["input_ids"], labelled[row][ordinal]
            histories.append(ids[:at])
            tokens.append(ids[at])
        return self._sampler.log_probs(logits, histories, torch.tensor(tokens, device=logits.device))
