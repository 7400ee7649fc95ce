"""Adds tower reuse, suppressed tokens and the mismatch check's logit probe to Megatron's passes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from mcore_bridge import unwrap_model
from megatron.core import mpu, tensor_parallel
from swift.megatron.trainers import grpo_trainer
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
from swift.rlhf_trainers.utils import collate_to_grpo_micro_batch

from swift_omni_grpo.backends.runner import reusing_features
from swift_omni_grpo.compute.clips import ClipPool
from swift_omni_grpo.compute.optimizations import for_megatron
from swift_omni_grpo.compute.towers import Towers, share_features
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.families.omni_template import one_interleaving
from swift_omni_grpo.records import MicroBatch, OmniSample
from swift_omni_grpo.utils.overrides import temporarily


class Passes:
    """Provides the contexts in which Megatron collates a rollout and runs its forward passes."""

    def __init__(self, trainer: MegatronGRPOTrainer) -> None:
        self._backend, self._placeholders = trainer.backend, trainer.placeholders
        args, spec = trainer.args, spec_of(trainer.template)
        self._allowed = for_megatron(args, spec, trainer.backend.settings)
        self._towers: dict[torch.nn.Module, Towers] = {}  # by model
        if "towers" in self._allowed:
            one_interleaving()
        if "towers" in self._allowed and mpu.is_pipeline_first_stage():
            policy, sharded = trainer.unwrapped_models[0], args.use_megatron_fsdp
            for model in (policy, *trainer.ref_models):
                self._towers[model] = Towers(*spec.towers(model.visual), sharded=sharded, skips_dummies=True)
                if model is not policy and not sharded:
                    share_features(self._towers[model], self._towers[policy])

    def collating(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which ms-swift collates one rollout into `MicroBatch`es."""
        self._backend.announce(self._allowed)
        return temporarily(grpo_trainer, collate_to_grpo_micro_batch=functools.partial(self._collate, ClipPool()))

    def _collate(
        self, pool: ClipPool, samples: list[OmniSample], *args: object, **options: object
    ) -> tuple[dict[str, Any], MicroBatch]:
        texts, media = [sample.without_media() for sample in samples], None
        # A teacher's view has media of its own.
        if "towers" in self._allowed and not any(sample.build_teacher_view() for sample in samples):
            media = [pool.media_of(sample.encoded) for sample in samples]
            for sample in samples:
                sample.encoded = pool.without_values(sample.encoded)
        inputs, plain = collate_to_grpo_micro_batch(samples, *args, **options)
        return inputs, MicroBatch(**vars(plain), samples=texts, media=media)

    @contextlib.contextmanager
    def running(self, model: torch.nn.Module, batch: MicroBatch) -> Iterator[None]:
        """Wrap one pass of `model` over `batch`, reusing tower features and suppressing media placeholders' logits."""
        with contextlib.ExitStack() as stack:
            if batch.media is not None and self._towers:
                stack.enter_context(reusing_features(self._towers[unwrap_model(model)], batch.media))
            if mpu.is_pipeline_last_stage():
                stack.enter_context(model.register_forward_hook(self._suppress))
            yield

    def _suppress(self, _module: torch.nn.Module, _inputs: object, logits: torch.Tensor) -> None:
        self._placeholders.suppress_in_shard(logits, mpu.get_tensor_model_parallel_rank())

    def probing(
        self, model: torch.nn.Module, batch: MicroBatch, labels: torch.Tensor, places: torch.Tensor | None
    ) -> Any:
        """Return a context in which a pass leaves its full-vocabulary logits at `places` in `batch.probe`.

        `places` holds (row, column) pairs of the completion mask, and `labels` is (rows, tokens).
        """
        if places is None or not mpu.is_pipeline_last_stage():
            return contextlib.nullcontext()
        # However the rows are packed or padded, the mask and the labels list the completions' tokens in one order.
        rows, columns = (labels.roll(-1, -1) != -100).nonzero()[batch.ordinals(places)].T

        def keep(_module: torch.nn.Module, _inputs: object, logits: torch.Tensor) -> None:
            batch.probe = places, tensor_parallel.gather_from_tensor_model_parallel_region(logits[rows, columns])

        return model.register_forward_hook(keep)

    def take_metrics(self, steps: int) -> dict[str, float]:
        """Return rank 0's metrics since the last call.

        All ranks must call it, since the rank that logs may belong to a pipeline stage without towers.
        """
        if "towers" not in self._allowed:
            return {}
        clips = sum(tower.take_clips_run() for towers in self._towers.values() for tower in towers)
        return {"omni/tower_clips": self._backend.gather([clips])[0] / steps}
