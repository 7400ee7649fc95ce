"""Collates a rollout's micro-batches in ms-swift's place, and plans how each is computed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from swift.rlhf_trainers.utils import collate_to_grpo_micro_batch
from swift.template import Template
from swift.utils import to_device

from swift_omni_grpo.backends.routed_experts import RoutedExperts
from swift_omni_grpo.backends.runner import Scores
from swift_omni_grpo.compute.clips import Clip, ClipPool, Media, model_inputs
from swift_omni_grpo.compute.encoders import RowPool
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import UNSCORED, PassPlan
from swift_omni_grpo.media.probe import encode, probe_row
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import MicroBatch, OmniSample


@dataclass
class PlannedBatch(MicroBatch):
    """A micro-batch together with the plan by which it is computed."""

    plan: PassPlan | None = None  # None for ms-swift's own way, or where no row is computed
    stock_tokens: int = 0  # that ms-swift's own layout would compute

    @property
    def is_planned(self) -> bool:
        """Return whether it is computed by its plan, or has no row to compute, and not in ms-swift's own way."""
        return self.plan is not None or self.computed_rows is not None

    def spread(self, scores: Scores | None, places: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return a pass's log-probs and entropies as (rows, tokens), and keep its logits at `places` as `probe`.

        A row that was not computed gets its old log-probs. Its ratio is then 1, and nothing overflows before its
        advantage of 0 multiplies it.
        """
        mask, old = self.computed_mask, self.old_per_token_logps
        logps = torch.zeros_like(mask, dtype=torch.float32) if old is None else old
        if scores is None or self.plan is None:
            return logps if scores is None else logps + scores.logps.sum() * 0, None
        if places is not None and scores.probe is not None:
            self.probe = places, scores.probe
        entropies = None if scores.entropies is None else torch.zeros_like(logps).masked_scatter(mask, scores.entropies)
        return logps.masked_scatter(mask, scores.logps), entropies


class Planner:
    """Makes a model's inputs and plans from encoded rows. One instance serves one rollout, whose clips it holds."""

    def __init__(self, template: Template, device: torch.device, *, whole: bool = False) -> None:
        """With `whole`, a packed row has every token that ms-swift's own would have, as a router loss needs."""
        self._template, self._device, self._spec, self._whole = template, device, spec_of(template), whole
        self._ids = self._spec.media_token_ids(template.processor)
        self.pool = ClipPool() if self._spec.packs_media else RowPool(self._spec, self._ids)

    def collate(
        self,
        allowed: Optimizations,
        group_size: int,
        experts: RoutedExperts | None,
        samples: list[OmniSample],
        template: Template,
        **options: object,
    ) -> tuple[dict[str, Any], PlannedBatch]:
        """Return what ms-swift's `collate_to_grpo_micro_batch` does, with a plan attached to the batch."""
        stock = functools.partial(collate_to_grpo_micro_batch, template=template, **options)
        for sample in () if template.use_megatron else samples:
            sample.routed_experts = None  # ms-swift would hand the last turn's to the model, as only Megatron's expects
        texts, computed = [s.without_media() for s in samples], [s for s in samples if s.needs_pass]
        media = [self.pool.media_of(s.encoded) for s in computed] if "towers" in allowed or "prefix" in allowed else []
        reused, plan = media if "towers" in allowed else None, None
        for sample in samples if "towers" in allowed else ():
            sample.encoded = self.pool.without_values(sample.encoded)
        if "prefix" in allowed and computed:
            rows = [self.row(s.encoded, own, s.by_scheduler) for s, own in zip(computed, media, strict=True)]
            if packing := Packing.if_worthwhile(rows, self._stock_tokens(computed), self._device, group_size):
                plan = self.packed(packing, [sample.encoded for sample in computed], reuses="towers" in allowed)
                plan = replace(plan, routed_experts=experts.packed(computed, rows, packing)) if experts else plan
        skips_rows, stock_tokens = len(computed) < len(samples), self._stock_tokens(samples)
        # Where ms-swift's inputs will not run, the text is enough for it to make the masks.
        inputs, plain = stock([sample.without_media() for sample in samples] if plan or skips_rows else samples)
        if plan and self._whole:
            plan = replace(plan, padding=inputs["input_ids"].numel() - stock_tokens)
        if not plan and computed and "logits" in allowed:
            own = stock(computed)[0] if skips_rows else inputs
            plan = PassPlan.of_rows(_without_labels(own), own["labels"], reused)
            plan = replace(plan, routed_experts=experts.padded(computed, own["labels"])) if experts else plan
        batch = PlannedBatch(**vars(plain), samples=texts, media=reused, plan=plan, stock_tokens=stock_tokens)
        if skips_rows:
            batch.computed_rows = torch.tensor([sample.needs_pass for sample in samples], device=self._device)
        return inputs, batch

    def _stock_tokens(self, samples: list[OmniSample]) -> int:
        lengths = [len(sample.encoded["input_ids"]) for sample in samples]
        return sum(lengths) if self._template.padding_free else len(lengths) * max(lengths)

    def row(self, encoded: dict[str, Any], media: Media, has_turns: bool = False) -> Row:
        """Return an encoded row, split into its prompt and its completion, which has the media of any later turns."""

        def split(prompt: Sequence[int]) -> tuple[Media, Media]:
            return media.split({kind: prompt.count(self._ids[kind]) for kind in self._spec.kinds}, self._tokens_of)

        splits = has_turns and self._spec.packs_media  # to other models, all of a row's images are one clip
        row = Row.of(encoded["input_ids"], encoded["labels"], media, set(self._ids.values()), split if splits else None)
        return replace(row, whole=self._whole)

    def _tokens_of(self, clip: Clip) -> int:
        if len(clip.shape) == 1:
            return self._spec.audio_tokens(*clip.shape)
        return math.prod(clip.shape) // self._template.processor.image_processor.merge_size**2

    def packed(self, packing: Packing, rows: list[dict[str, Any]], *, reuses: bool) -> PassPlan:
        """Return the plan of a packing of these encoded `rows`. If it `reuses` features, it has no media's values."""
        media = packing.media if self._spec.packs_media else []
        inputs_of = functools.partial(model_inputs, device=self._device, with_values=not reuses)
        bidirectional = [self._ids[role] for role in self._spec.bidirectional]
        plan = packing.lay_out(
            [self._positions(rows[at]) for at in packing.positioned], inputs_of(media), bidirectional
        )
        later = inputs_of(media[1:]) if plan.prompt else {}
        return replace(plan, media=packing.media if reuses else None, later_inputs=later)

    def _positions(self, encoded: dict[str, Any]) -> torch.Tensor:
        made = self._template.data_collator([dict(encoded)]).get("position_ids") if self._spec.reads_media else None
        return made[:, 0] if made is not None and made.ndim == 3 else torch.arange(len(encoded["input_ids"]))

    def inputs_of(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's inputs for these encoded rows, in ms-swift's own layout."""
        return to_device(_without_labels(self._template.data_collator(list(map(dict, rows)))), self._device)

    def dummy_inputs(self) -> dict[str, Any]:
        """Return the inputs of a two-token pass, which only keeps the ranks in step."""
        ids = [self._template.tokenizer.eos_token_id] * 2
        return self.inputs_of([{"input_ids": ids, "labels": ids, "length": 2}])

    def dummy_plan(self, padding_to: int | None) -> PassPlan:
        """Return the plan of such a pass, padded to a multiple of `padding_to` tokens."""
        ids = [self._template.tokenizer.eos_token_id] * 2
        row = {"input_ids": ids, "labels": [UNSCORED, ids[1]], "length": 2}
        inputs = to_device(self._template.data_collator([row], padding_to=padding_to), self._device)
        return PassPlan.of_rows(_without_labels(inputs), inputs["labels"], ())

    def probe_sample(self) -> dict[str, Any]:
        """Return an encoded row with an answer, and one item of each kind of media that the model's spec covers."""
        row = probe_row(self._spec.kinds)
        row["messages"].append({"role": "assistant", "content": "It is noise."})
        return {name: value for name, value in encode(self._template, row, "train").items() if name != "_extra_kwargs"}


def zero_variance_rows(rewards: torch.Tensor, group: int, *, keep_one: bool) -> torch.Tensor:
    """Return a mask, of shape (completions,), of the completions whose group's rewards are all equal.

    `rewards` is (completions, reward functions), over all ranks. If every group has zero variance, `keep_one` leaves
    the first completion out of the mask, so that the train-inference mismatch can still be measured.
    """
    groups = rewards.nan_to_num(torch.inf).unflatten(0, (-1, group))
    zero_variance = (groups == groups[:, :1]).flatten(1).all(1).repeat_interleave(group)
    zero_variance[0] &= ~(zero_variance.all() & keep_one)
    return zero_variance


def _without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in ("labels", "loss_scale")}
