"""Collates a rollout's micro-batches in ms-swift's place, and plans how each is computed."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from swift.rl_core.data import GRPOBatch
from swift.rlhf_trainers.utils import collate_to_grpo_micro_batch
from swift.template import Template
from swift.utils import to_device

from swift_omni_grpo.backends.transformers.routed_experts import RoutedExperts
from swift_omni_grpo.compute.clips import ClipPool, Media
from swift_omni_grpo.compute.encoders import RowPool
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.media.probe import encode, probe_row
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import MicroBatch, OmniSample

_ONLY_FOR_POSITIONS = ("video_second_per_grid", "second_per_grid_ts")


@dataclass
class PlannedBatch(MicroBatch):
    """A micro-batch together with the plan by which it is computed."""

    plan: PassPlan | None = None  # None for ms-swift's own way, or where no row is computed
    media: list[Media] | None = None  # in ms-swift's own way: what the inputs' empty tensors stand for
    stock_tokens: int = 0

    @classmethod
    def of(cls, batch: GRPOBatch) -> "PlannedBatch":
        """Return `batch` as a `PlannedBatch`, since ms-swift cuts an oversized micro-batch into plain ones."""
        return batch if isinstance(batch, cls) else cls(**vars(batch))

    @property
    def is_planned(self) -> bool:
        return self.plan is not None or self.computed_rows is not None


class Packer:
    """Lays encoded rows out as packed plans, with a template's positions and media inputs."""

    def __init__(self, template: Template, device: torch.device) -> None:
        self._template, self._device, self._spec = template, device, spec_of(template)
        self._ids = self._spec.media_token_ids(template.processor)
        self.pool = ClipPool() if self._spec.packs_media else RowPool(self._spec, self._ids)

    def row(self, encoded: dict[str, Any], media: Media) -> Row:
        return Row.of(encoded["input_ids"], encoded["labels"], media, set(self._ids.values()))

    def lay_out(self, packing: Packing, leaders: list[dict[str, Any]]) -> PassPlan:
        """Return the plan of a packing, given in `leaders` one encoded row for each distinct prompt."""
        inputs = self._template._data_collator_mm_data(list(map(dict, leaders))) if self._spec.packs_media else {}
        inputs = to_device({k: v for k, v in inputs.items() if k not in _ONLY_FOR_POSITIONS}, self._device)
        bidirectional = [self._ids[role] for role in self._spec.bidirectional]
        return packing.lay_out(list(map(self._positions, leaders)), inputs, bidirectional)

    def alone(self, encoded: dict[str, Any], media: Media) -> PassPlan:
        """Return the packed plan of one row, which has been left without its media's values."""
        return replace(self.lay_out(Packing([self.row(encoded, media)], self._device), [encoded]), media=[media])

    def _positions(self, encoded: dict[str, Any]) -> torch.Tensor:
        made = self._template.data_collator([dict(encoded)]).get("position_ids") if self._spec.reads_media else None
        return made[:, 0] if made is not None and made.ndim == 3 else torch.arange(len(encoded["input_ids"]))


@dataclass(frozen=True)
class Planner:
    """Collates and plans the micro-batches of one rollout."""

    packer: Packer
    allowed: Optimizations
    group_size: int
    routed_experts: RoutedExperts | None

    def collate(
        self, samples: list[OmniSample], template: Template, **options: Any
    ) -> tuple[dict[str, Any], PlannedBatch]:
        """Return what ms-swift's `collate_to_grpo_micro_batch` does, with a plan attached to the batch."""
        stock = functools.partial(collate_to_grpo_micro_batch, template=template, **options)
        pool, reuses_towers, shares_prefix = self.packer.pool, "towers" in self.allowed, "prefix" in self.allowed
        for sample in samples:
            sample.routed_experts = None  # ms-swift would hand the last turn's to the model, as only Megatron's expects
        texts, stock_tokens = [sample.without_media() for sample in samples], _stock_tokens(samples, template)
        computed = [sample for sample in samples if sample.needs_pass]
        media = [pool.media_of(sample.encoded) for sample in computed] if reuses_towers or shares_prefix else []
        for sample in samples if reuses_towers else ():
            sample.encoded = pool.without_values(sample.encoded)
        plan = self._packed(computed, media, template, options["device"]) if shares_prefix and computed else None
        if plan or len(computed) < len(samples):
            # The text is enough for ms-swift to make the masks, without positions for every row.
            inputs, plain = stock([sample.without_media() for sample in samples])
            rows = None if plan or not computed else stock(computed)[0]
        else:
            inputs, plain = stock(samples)
            rows = inputs if "logits" in self.allowed else None
        reused = media if reuses_towers else None
        if rows is not None:
            experts = self.routed_experts.padded(computed, rows["labels"]) if self.routed_experts else None
            plan = replace(PassPlan.of_rows(_without_labels(rows), rows["labels"], reused), routed_experts=experts)
        batch = PlannedBatch(**vars(plain), samples=texts, plan=plan, media=reused, stock_tokens=stock_tokens)
        if len(computed) < len(samples):
            batch.computed_rows = torch.tensor([sample.needs_pass for sample in samples], device=options["device"])
        return inputs, batch

    def _packed(
        self, samples: list[OmniSample], media: list[Media], template: Template, device: torch.device
    ) -> PassPlan | None:
        """Return a plan that computes each distinct prompt once, or None if that would save too little."""
        rows = [self.packer.row(sample.encoded, own) for sample, own in zip(samples, media, strict=True)]
        if not (packing := Packing.if_worthwhile(rows, _stock_tokens(samples, template), device, self.group_size)):
            return None
        plan = self.packer.lay_out(packing, [samples[index].encoded for index in packing.leaders])
        experts = self.routed_experts.packed(samples, rows, packing) if self.routed_experts else None
        reused = [media[index] for index in packing.leaders] if "towers" in self.allowed else None
        return replace(plan, media=reused, routed_experts=experts)


def zero_variance_rows(rewards: torch.Tensor, group: int) -> torch.Tensor:
    """Return a mask, of shape (completions,), of the completions whose group's rewards are all equal.

    `rewards` is (completions, reward functions), over all ranks. If every group has zero variance, the first completion
    is left out of the mask, so that the train-inference mismatch can still be measured.
    """
    groups = rewards.nan_to_num(torch.inf).unflatten(0, (-1, group))
    zero_variance = (groups == groups[:, :1]).flatten(1).all(1).repeat_interleave(group)
    zero_variance[0] &= ~zero_variance.all()
    return zero_variance


def dummy_inputs(template: Template, device: torch.device) -> dict[str, Any]:
    """Return the inputs of a two-token pass, which only keeps the ranks in step."""
    ids = [template.tokenizer.eos_token_id] * 2
    return collated(template, device, [{"input_ids": ids, "labels": ids, "length": 2}])


def collated(template: Template, device: torch.device, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a model's inputs for these encoded rows."""
    return to_device(_without_labels(template.data_collator(rows)), device)


def probe_sample(template: Template) -> dict[str, Any]:
    """Return an encoded row with an answer, and one item of each kind of media that the model's spec covers."""
    row = probe_row(spec_of(template).kinds)
    row["messages"].append({"role": "assistant", "content": "It is noise."})
    return {name: value for name, value in encode(template, row, "train").items() if name != "_extra_kwargs"}


def _stock_tokens(samples: list[OmniSample], template: Template) -> int:
    lengths = [len(sample.encoded["input_ids"]) for sample in samples]
    return sum(lengths) if template.padding_free else len(lengths) * max(lengths)


def _without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in ("labels", "loss_scale")}
