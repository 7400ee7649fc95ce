"""Makes a plan of each of a rollout's micro-batches, in the place of ms-swift's collating."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from swift.utils import to_device

from swift_omni_grpo.backends.transformers.optimizations import Optimizations
from swift_omni_grpo.backends.transformers.routes import Routes
from swift_omni_grpo.compute.clips import ClipPool, Media, without_values
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import Plan
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import MicroBatch, OmniSample

# In the place of old log-probs that the training pass will give. Left with None, ms-swift takes that pass's own.
UNWANTED = torch.empty(0)
_ONLY_FOR_POSITIONS = ("video_second_per_grid", "second_per_grid_ts")


@dataclass
class PlannedBatch(MicroBatch):
    """With the way in which it is computed."""

    plan: Plan | None = None  # None for ms-swift's own way, or where no row is computed
    media: list[Media] | None = None  # in ms-swift's own way: what the inputs' empty tensors stand for
    stock_tokens: int = 0

    @classmethod
    def of(cls, batch: Any) -> "PlannedBatch":
        """ms-swift cuts an oversized micro-batch into plain ones."""
        return batch if isinstance(batch, cls) else cls(**vars(batch))

    @property
    def is_planned(self) -> bool:
        return self.plan is not None or self.computed_rows is not None


class Planner:
    """For one rollout, of which the `tied` samples, by their ids, need no pass."""

    def __init__(
        self,
        stock: Callable[..., Any],
        allowed: Optimizations,
        tied: Collection[int],
        group: int,
        routes: Routes | None,
    ) -> None:
        self._stock, self._allowed, self._tied, self._group, self._pool = stock, allowed, tied, group, ClipPool()
        self._routes = routes

    def collate(self, samples: list[OmniSample], template: Any, **options: Any) -> tuple[dict[str, Any], PlannedBatch]:
        for sample in samples:
            sample.routed_experts = None  # ms-swift would hand the last turn's to the model, as only Megatron's expects
        allowed, texts = self._allowed, [sample.without_media() for sample in samples]
        lengths = [len(sample.encoded["input_ids"]) for sample in samples]
        computed = [sample for sample in samples if id(sample) not in self._tied]
        media = [self._pool.media_of(sample.encoded) for sample in computed] if allowed.towers or allowed.prefix else []
        for sample in samples if allowed.towers else ():
            sample.encoded = without_values(sample.encoded)
        plan = self._packed(computed, media, template, options["device"]) if allowed.prefix and computed else None
        if plan or len(computed) < len(samples):
            # The text is enough for ms-swift to make the masks, without positions for every row.
            inputs, plain = self._stock([sample.without_media() for sample in samples], template, **options)
            rows = None if plan or not computed else self._stock(computed, template, **options)[0]
        else:
            inputs, plain = self._stock(samples, template, **options)
            rows = inputs if allowed.logits else None
        if rows is not None:
            plan = Plan.of_rows(_without_labels(rows), rows["labels"], media if allowed.towers else None)
            plan = replace(plan, routes=self._routes.padded(computed, rows["labels"]) if self._routes else None)
        batch = PlannedBatch(**vars(plain), samples=texts, awaits_policy=not allowed.old_pass, plan=plan)
        batch.media = media if allowed.towers else None
        batch.stock_tokens = _stock_tokens(lengths, template)
        batch.old_per_token_logps = UNWANTED if allowed.old_pass else None
        if len(computed) < len(samples):
            batch.computed_rows = torch.tensor([id(s) not in self._tied for s in samples], device=options["device"])
        return inputs, batch

    def _packed(self, samples: list[OmniSample], media: list[Media], template: Any, device: Any) -> Plan | None:
        media_tokens = set(spec_of(template).media_token_ids(template.processor).values())
        rows = [
            Row.of(sample.encoded["input_ids"], sample.encoded["labels"], own, media_tokens)
            for sample, own in zip(samples, media, strict=True)
        ]
        stock_tokens = _stock_tokens([len(row.ids) for row in rows], template)
        if not (packing := Packing.if_worthwhile(rows, stock_tokens, device, self._group)):
            return None
        leaders = [samples[index].encoded for index in packing.leaders]
        inputs = template._data_collator_mm_data([dict(leader) for leader in leaders])
        inputs = {name: value for name, value in inputs.items() if name not in _ONLY_FOR_POSITIONS}
        plan = packing.lay_out([_positions(leader, template) for leader in leaders], to_device(inputs, device))
        plan = replace(plan, routes=self._routes.packed(samples, rows, packing) if self._routes else None)
        return replace(plan, media=[media[index] for index in packing.leaders]) if self._allowed.towers else plan


def tied_rows(rewards: torch.Tensor, group: int) -> torch.Tensor:
    """Of all ranks' completions, by rewards: those whose group scored alike. One is spared for the drift check."""
    groups = rewards.nan_to_num(torch.inf).unflatten(0, (-1, group))
    tied = (groups == groups[:, :1]).flatten(1).all(1).repeat_interleave(group)
    tied[0] &= ~tied.all()
    return tied


def least_inputs(template: Any, device: torch.device) -> dict[str, Any]:
    """For a pass that only keeps the ranks in step."""
    ids = [template.tokenizer.eos_token_id] * 2
    return to_device(_without_labels(template.data_collator([{"input_ids": ids, "labels": ids, "length": 2}])), device)


def _stock_tokens(lengths: list[int], template: Any) -> int:
    return sum(lengths) if template.padding_free else len(lengths) * max(lengths)


def _without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in ("labels", "loss_scale")}


def _positions(encoded: dict[str, Any], template: Any) -> torch.Tensor:
    if not spec_of(template).media_roles:
        return torch.arange(len(encoded["input_ids"]))
    return template.data_collator([dict(encoded)])["position_ids"][:, 0]
