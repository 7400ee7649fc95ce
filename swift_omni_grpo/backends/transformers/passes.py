"""Puts the shared computation behind ms-swift's old-policy, reference and training passes."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from swift.rlhf_trainers import GRPOTrainer, grpo_trainer
from swift.utils import to_device

from swift_omni_grpo.backends.transformers.optimizations import Optimizations, is_sharded, same_weights
from swift_omni_grpo.compute.clips import ClipPool, Media, without_values
from swift_omni_grpo.compute.packing import Packing, Row, last_logits_only
from swift_omni_grpo.compute.towers import Towers
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.omni_template import one_interleaving
from swift_omni_grpo.records import MicroBatch, OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.overrides import temporarily

Scores = tuple[torch.Tensor, torch.Tensor | None]  # log-probs and entropies
# In the place of old log-probs that the training pass will give. Left with None, ms-swift takes that pass's own.
UNWANTED = torch.empty(0)


@dataclass
class PlannedBatch(MicroBatch):
    """With the way in which it is computed."""

    packing: Packing | None = None
    media: list[Media] | None = None  # what the inputs' empty tensors stand for
    last_logits: bool = False

    @classmethod
    def of(cls, batch: Any) -> "PlannedBatch":
        """ms-swift cuts an oversized micro-batch into plain ones."""
        return batch if isinstance(batch, cls) else cls(**vars(batch))


class Passes:
    def __init__(self, trainer: GRPOTrainer, settings: Settings) -> None:
        self._trainer, self._spec = trainer, spec_of(trainer.template)
        self.allowed = Optimizations.allowed(trainer, settings)
        self._media_tokens = set(self._spec.media_token_ids(trainer.template.processor).values())
        self._tokens = self._stock_tokens = 0
        if self.allowed.towers:
            one_interleaving()

    @functools.cached_property
    def _towers(self) -> dict[int, Towers]:
        """By model. Made at the first rollout, when DeepSpeed has wrapped the models and a checkpoint is loaded."""
        trainer = self._trainer
        cores = [self._core(model) for model in (trainer.model, trainer.ref_model) if model is not None]
        policy, *references = towers = [Towers(core, sharded=is_sharded(trainer)) for core in cores]
        for reference in references:
            if trainer.args.sync_ref_model:
                reference.vision.weights = reference.audio.weights = None
            elif not trainer.is_fsdp_enabled:
                reference.borrow_from(policy, same_weights)
        return dict(zip(map(id, cores), towers, strict=True))

    def _core(self, model: Any) -> Any:
        return self._spec.core(self._trainer.accelerator.unwrap_model(model))

    def collating(self, samples: list[OmniSample]) -> contextlib.AbstractContextManager[None]:
        """Within it, ms-swift's micro-batches of this rollout are PlannedBatches. All ranks must enter it."""
        allowed = self.allowed
        if allowed and any(gather_object([any(sample.build_teacher_view() for sample in samples)])):
            allowed = allowed.with_a_teacher()
        collate = functools.partial(self._collate, grpo_trainer.collate_to_grpo_micro_batch, allowed, ClipPool())
        return temporarily(grpo_trainer, collate_to_grpo_micro_batch=collate)

    def _collate(
        self, stock: Any, allowed: Optimizations, pool: ClipPool, samples: list[Any], template: Any, **options: Any
    ) -> tuple[dict[str, Any], PlannedBatch]:
        packing, texts = None, [sample.without_media() for sample in samples]
        lengths = [len(sample.encoded["input_ids"]) for sample in samples]
        stock_tokens = sum(lengths) if template.padding_free else len(lengths) * max(lengths)
        media = [pool.media_of(s.encoded) for s in samples] if allowed.towers or allowed.prefix else []
        if allowed.towers:
            for sample in samples:
                sample.encoded = without_values(sample.encoded)
        if allowed.prefix:
            rows = [
                Row.of(sample.encoded["input_ids"], sample.encoded["labels"], own, self._media_tokens)
                for sample, own in zip(samples, media, strict=True)
            ]
            packing = Packing.if_worthwhile(rows, stock_tokens, options["device"])
        if packing:  # the text is enough for ms-swift to make the masks, without positions for every row
            _, plain = stock([sample.without_media() for sample in samples], template, **options)
            inputs = _packed_inputs(packing, [samples[index].encoded for index in packing.leaders], template)
            inputs, media = to_device(inputs, options["device"]), [media[index] for index in packing.leaders]
        else:
            inputs, plain = stock(samples, template, **options)
        batch = PlannedBatch(**vars(plain), samples=texts, awaits_policy=not allowed.old_pass, packing=packing)
        batch.media, batch.last_logits = media if allowed.towers else None, allowed.logits
        batch.old_per_token_logps = UNWANTED if allowed.old_pass else None
        if allowed:
            self._stock_tokens += stock_tokens
            self._tokens += packing.tokens if packing else stock_tokens
        return inputs, batch

    def probing(self, model: Any, batch: PlannedBatch, places: torch.Tensor | None) -> Any:
        """A context in which a pass leaves its logits at these places of the completion mask in `batch.probe`."""
        if places is None:
            return contextlib.nullcontext()
        if batch.packing:
            rows, columns = batch.packing.locate(batch.completion_mask, places)
        else:
            rows, columns = places.unbind(1)
            if self._trainer.template.padding_free:  # the mask's rows are right-aligned pieces of one packed row
                rows, columns = rows * 0, columns + batch.seq_lengths.cumsum(0)[rows] - batch.logits_to_keep
            columns = columns - batch.logits_to_keep - 1

        def keep(_module: Any, _inputs: Any, output: Any) -> None:
            batch.probe = places, output.logits.detach()[rows, columns]

        return model.register_forward_hook(keep)

    def score(
        self, stock: Callable[..., Scores], model: Any, inputs: Any, batch: PlannedBatch, entropy: bool
    ) -> Scores:
        """`stock` scores a micro-batch that is laid out as ms-swift has it."""
        with contextlib.ExitStack() as stack:
            if batch.media is not None:
                stack.enter_context(self._towers[id(self._core(model))].reading(batch.media))
            if packing := batch.packing:
                stack.enter_context(packing.running(self._core(model)))
                targets, mask = packing.targets, batch.completion_mask
                logps, entropies = self._trainer._get_logps_via_local_forward(
                    model, inputs, targets.shape[1], targets, compute_entropy=entropy
                )
                return packing.unfold(logps, mask), packing.unfold(entropies, mask) if entropy else None
            if batch.last_logits:
                stack.enter_context(last_logits_only(self._spec.head(self._core(model)), batch.logits_to_keep + 1))
            return stock(model, inputs, batch, compute_entropy=entropy)

    def take_metrics(self, steps: int) -> dict[str, float]:
        """This rank's, since the last call."""
        if not self._tokens:
            return {}
        metrics = {"omni/token_ratio": self._stock_tokens / self._tokens}
        self._tokens = self._stock_tokens = 0
        if self.allowed.towers:
            metrics["omni/tower_clips"] = sum(towers.take_clips_run() for towers in self._towers.values()) / steps
        return metrics


def _packed_inputs(packing: Packing, leaders: list[dict[str, Any]], template: Any) -> dict[str, Any]:
    positions = [template.data_collator([dict(leader)])["position_ids"][:, 0] for leader in leaders]
    media = template._data_collator_mm_data([dict(leader) for leader in leaders])
    media.pop("video_second_per_grid", None)  # only positions depend on it
    return media | packing.lay_out(positions)
