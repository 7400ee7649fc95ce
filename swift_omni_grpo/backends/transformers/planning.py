"""Collates a rollout's micro-batches in ms-swift's place, and plans how each is computed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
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

if TYPE_CHECKING:
    from swift.rl_core.data import GRPOBatch
    from swift.template import Template

# In the place of old log-probs that the training pass will give. Left with None, ms-swift takes that pass's own.
UNWANTED = torch.empty(0)
_ONLY_FOR_POSITIONS = ("video_second_per_grid", "second_per_grid_ts")


@dataclass
class PlannedBatch(MicroBatch):
    """A micro-batch together with the plan by which it is computed."""

    plan: PassPlan | None = None  # None for ms-swift's own way, or where no row is computed
    media: list[Media] | None = None  # in ms-swift's own way: what the inputs' empty tensors stand for
    stock_tokens: int = 0

    @classmethod
    def of(cls, batch: "GRPOBatch") -> "PlannedBatch":
        """Return `batch` as a `PlannedBatch`, since ms-swift cuts an oversized micro-batch into plain ones."""
        return batch if isinstance(batch, cls) else cls(**vars(batch))

    @property
    def is_planned(self) -> bool:
        return self.plan is not None or self.computed_rows is not None


class Packer:
    """Lays encoded rows out as packed plans, with a template's positions and media inputs."""

    def __init__(self, template: "Template", device: torch.device) -> None:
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


class Planner:
    """Collates and plans the micro-batches of one rollout.

    `zero_variance` holds the `id()` of each sample that needs no pass, because its group's rewards are all equal.
    """

    def __init__(
        self,
        stock: Callable[..., Any],
        packer: Packer,
        allowed: Optimizations,
        zero_variance: Collection[int],
        group: int,
        routed_experts: RoutedExperts | None,
    ) -> None:
        self._stock, self._allowed, self._zero_variance, self._group, self._routed_experts = (
            stock,
            allowed,
            zero_variance,
            group,
            routed_experts,
        )
        self._packer, self._pool = packer, packer.pool

    def collate(
        self, samples: list[OmniSample], template: "Template", **options: Any
    ) -> tuple[dict[str, Any], PlannedBatch]:
        """Return what ms-swift's `collate_to_grpo_micro_batch` does, with a plan attached to the batch."""
        for sample in samples:
            sample.routed_experts = None  # ms-swift would hand the last turn's to the model, as only Megatron's expects
        allowed, texts = self._allowed, [sample.without_media() for sample in samples]
        lengths = [len(sample.encoded["input_ids"]) for sample in samples]
        computed = [sample for sample in samples if id(sample) not in self._zero_variance]
        media = [self._pool.media_of(sample.encoded) for sample in computed] if allowed.towers or allowed.prefix else []
        for sample in samples if allowed.towers else ():
            sample.encoded = self._pool.without_values(sample.encoded)
        plan = self._packed(computed, media, template, options["device"]) if allowed.prefix and computed else None
        if plan or len(computed) < len(samples):
            # The text is enough for ms-swift to make the masks, without positions for every row.
            inputs, plain = self._stock([sample.without_media() for sample in samples], template, **options)
            rows = None if plan or not computed else self._stock(computed, template, **options)[0]
        else:
            inputs, plain = self._stock(samples, template, **options)
            rows = inputs if allowed.logits else None
        if rows is not None:
            plan = PassPlan.of_rows(_without_labels(rows), rows["labels"], media if allowed.towers else None)
            plan = replace(
                plan,
                routed_experts=self._routed_experts.padded(computed, rows["labels"]) if self._routed_experts else None,
            )
        batch = PlannedBatch(**vars(plain), samples=texts, awaits_policy=not allowed.old_pass, plan=plan)
        batch.media = media if allowed.towers else None
        batch.stock_tokens = _stock_tokens(lengths, template)
        batch.old_per_token_logps = UNWANTED if allowed.old_pass else None
        if len(computed) < len(samples):
            batch.computed_rows = torch.tensor(
                [id(s) not in self._zero_variance for s in samples], device=options["device"]
            )
        return inputs, batch

    def _packed(
        self, samples: list[OmniSample], media: list[Media], template: "Template", device: torch.device
    ) -> PassPlan | None:
        """Return a plan that computes each distinct prompt once, or None if that would save too little."""
        rows = [self._packer.row(sample.encoded, own) for sample, own in zip(samples, media, strict=True)]
        stock_tokens = _stock_tokens([len(row.ids) for row in rows], template)
        if not (packing := Packing.if_worthwhile(rows, stock_tokens, device, self._group)):
            return None
        plan = self._packer.lay_out(packing, [samples[index].encoded for index in packing.leaders])
        plan = replace(
            plan, routed_experts=self._routed_experts.packed(samples, rows, packing) if self._routed_experts else None
        )
        return replace(plan, media=[media[index] for index in packing.leaders]) if self._allowed.towers else plan


def zero_variance_rows(rewards: torch.Tensor, group: int) -> torch.Tensor:
    """Return a mask, of shape (completions,), of the completions whose group's rewards are all equal.

    `rewards` is (completions, reward functions), over all ranks. If every group has zero variance, the first completion
    is left out of the mask, so that the train-inference mismatch can still be measured.
    """
    groups = rewards.nan_to_num(torch.inf).unflatten(0, (-1, group))
    zero_variance = (groups == groups[:, :1]).flatten(1).all(1).repeat_interleave(group)
    zero_variance[0] &= ~zero_variance.all()
    return zero_variance


def least_inputs(template: "Template", device: torch.device) -> dict[str, Any]:
    """Return the inputs of a two-token pass, which only keeps the ranks in step."""
    ids = [template.tokenizer.eos_token_id] * 2
    return collated(template, device, [{"input_ids": ids, "labels": ids, "length": 2}])


def collated(template: "Template", device: torch.device, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a model's inputs for these encoded rows."""
    return to_device(_without_labels(template.data_collator(rows)), device)


def probe_sample(template: "Template") -> dict[str, Any]:
    """Return an encoded row with an answer, and one item of each kind of media that the model's spec covers."""
    row = probe_row(spec_of(template).kinds)
    row["messages"].append({"role": "assistant", "content": "It is noise."})
    return {name: value for name, value in encode(template, row, "train").items() if name != "_extra_kwargs"}


def _stock_tokens(lengths: list[int], template: "Template") -> int:
    return sum(lengths) if template.padding_free else len(lengths) * max(lengths)


def _without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in ("labels", "loss_scale")}
