"""Puts tower reuse, barred tokens and the drift check's probe behind Megatron's passes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from mcore_bridge import unwrap_model
from megatron.core import mpu, tensor_parallel
from swift.megatron.trainers import grpo_trainer
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer

from swift_omni_grpo.compute.clips import ClipPool, Media
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.compute.towers import Towers, equal_weights
from swift_omni_grpo.guards.placeholders import Placeholders
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.families.omni_template import one_interleaving
from swift_omni_grpo.records import MicroBatch, OmniSample
from swift_omni_grpo.utils.overrides import temporarily


@dataclass
class PlannedBatch(MicroBatch):
    media: list[Media] | None = None  # what the inputs' empty tensors stand for


class Passes:
    def __init__(self, trainer: MegatronGRPOTrainer, placeholders: Placeholders) -> None:
        self._backend, self._placeholders, args = trainer.backend, placeholders, trainer.args
        spec = spec_of(trainer.template)
        self._allowed = Optimizations.for_megatron(args, spec)
        self._reuses = self._allowed.towers
        self._towers: dict[int, Towers] = {}  # by model
        if self._reuses:
            one_interleaving()
        if self._reuses and mpu.is_pipeline_first_stage():
            models = [trainer.unwrapped_models[0], *trainer.ref_models]
            options = {"sharded": args.use_megatron_fsdp, "skips_dummies": True}
            policy, *references = towers = [Towers(*spec.towers(model.visual), **options) for model in models]
            for reference in () if args.use_megatron_fsdp else references:
                reference.borrow_from(policy, equal_weights)
            self._towers = dict(zip(map(id, models), towers, strict=True))

    def collating(self) -> contextlib.AbstractContextManager[None]:
        """Within it, ms-swift's micro-batches of one rollout are PlannedBatches."""
        self._backend.announce(self._allowed)
        collate = functools.partial(self._collate, grpo_trainer.collate_to_grpo_micro_batch, ClipPool())
        return temporarily(grpo_trainer, collate_to_grpo_micro_batch=collate)

    def _collate(
        self, stock: Any, pool: ClipPool, samples: list[OmniSample], template: Any, **options: Any
    ) -> tuple[dict[str, Any], PlannedBatch]:
        texts, media = [sample.without_media() for sample in samples], None
        if self._reuses and not any(sample.build_teacher_view() for sample in samples):  # which has media of its own
            media = [pool.media_of(sample.encoded) for sample in samples]
            for sample in samples:
                sample.encoded = pool.without_values(sample.encoded)
        inputs, plain = stock(samples, template, **options)
        return inputs, PlannedBatch(**vars(plain), samples=texts, awaits_policy=True, media=media)

    @contextlib.contextmanager
    def running(self, model: Any, batch: PlannedBatch) -> Iterator[None]:
        """Around one pass of `model` over `batch`."""
        with contextlib.ExitStack() as stack:
            if batch.media is not None and self._towers:
                stack.enter_context(self._towers[id(unwrap_model(model))].reading(batch.media))
            if mpu.is_pipeline_last_stage():
                stack.enter_context(model.register_forward_hook(self._suppress))
            yield

    def _suppress(self, _module: Any, _inputs: Any, logits: torch.Tensor) -> None:
        self._placeholders.suppress_in_shard(logits, mpu.get_tensor_model_parallel_rank())

    def probing(self, model: Any, batch: PlannedBatch, labels: torch.Tensor, places: torch.Tensor | None) -> Any:
        """A context in which a pass leaves its whole logits at these places of the completion mask in `batch.probe`."""
        if places is None or not mpu.is_pipeline_last_stage():
            return contextlib.nullcontext()
        # However the rows are packed or padded, the mask and the labels list the completions' tokens in one order.
        rows, columns = (labels.roll(-1, -1) != -100).nonzero()[batch.ordinals(places)].T

        def keep(_module: Any, _inputs: Any, logits: torch.Tensor) -> None:
            batch.probe = places, tensor_parallel.gather_from_tensor_model_parallel_region(logits[rows, columns])

        return model.register_forward_hook(keep)

    def take_metrics(self, steps: int) -> dict[str, float]:
        """Collective: rank 0's since the last call. The rank that logs may be of a stage without towers."""
        if not self._reuses:
            return {}
        clips = sum(towers.take_clips_run() for towers in self._towers.values())
        return {"omni/tower_clips": self._backend.gather([clips])[0] / steps}
