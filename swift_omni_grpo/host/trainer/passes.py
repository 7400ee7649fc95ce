"""Puts the shared computation behind ms-swift's old-policy, reference and training passes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from accelerate.utils import gather_object
from swift.rlhf_trainers import grpo_trainer
from swift.utils import to_device

from swift_omni_grpo.compute.clips import ClipPool, Media, hollow
from swift_omni_grpo.compute.packing import Packing, Row, last_logits_only
from swift_omni_grpo.compute.towers import Towers
from swift_omni_grpo.host.families import family_of, media_token_ids
from swift_omni_grpo.host.template import one_interleaving
from swift_omni_grpo.host.trainer.savings import Savings, is_sharded, same_weights
from swift_omni_grpo.settings import Settings

Scores = tuple[torch.Tensor, torch.Tensor | None]  # log-probs and entropies
_TEXT = ("input_ids", "labels", "loss_scale", "length")


@dataclass
class Plan:
    """How one micro-batch is computed."""

    packing: Packing | None = None
    media: list[Media] | None = None  # what the hollow inputs stand for
    last_logits: bool = False
    skips_old_pass: bool = False
    passes: int = 0  # how many ms-swift has asked for


def plan_of(batch: Any) -> Plan:
    return getattr(batch, "omni_plan", None) or Plan()


def skips_this_pass(batch: Any) -> bool:
    """ms-swift asks for the old policy's log-probs first. Given none, it takes the training pass's own."""
    plan = plan_of(batch)
    plan.passes += 1
    return plan.skips_old_pass and plan.passes == 1


class Passes:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._savings = trainer, Savings.allowed(trainer, settings)
        template = trainer.template
        self._media_tokens = set(media_token_ids(template.processor).values()) if family_of(template) else set()
        self._tokens = self._stock_tokens = 0
        if self._savings.towers:
            one_interleaving()

    @functools.cached_property
    def _towers(self) -> dict[int, Towers]:
        """By thinker. Made at the first rollout, when DeepSpeed has wrapped the models and a checkpoint is loaded."""
        trainer = self._trainer
        thinkers = [self._thinker(model) for model in (trainer.model, trainer.ref_model) if model is not None]
        policy, *references = towers = [Towers(thinker, sharded=is_sharded(trainer)) for thinker in thinkers]
        for reference in references:
            if trainer.args.sync_ref_model:
                reference.vision.weights = reference.audio.weights = None
            elif not trainer.is_fsdp_enabled:
                reference.borrow_from(policy, same_weights)
        return dict(zip(map(id, thinkers), towers, strict=True))

    def _thinker(self, model: Any) -> Any:
        return self._trainer.accelerator.unwrap_model(model).thinker

    @contextlib.contextmanager
    def collating(self, samples: list[Any]) -> Iterator[None]:
        """Within it, ms-swift's micro-batches of this rollout come with a plan. All ranks must enter it."""
        savings = self._savings
        if savings and any(gather_object([any(sample.build_teacher_view() for sample in samples)])):
            savings = savings.with_a_teacher()
        if not savings:
            yield
            return
        collate = functools.partial(self._collate, grpo_trainer.collate_to_grpo_micro_batch, savings, ClipPool())
        with mock.patch.object(grpo_trainer, "collate_to_grpo_micro_batch", collate):
            yield

    def _collate(
        self,
        stock: Callable[..., Any],
        savings: Savings,
        pool: ClipPool,
        samples: list[Any],
        template: Any,
        **options: Any,
    ) -> tuple[dict[str, Any], Any]:
        packing, lengths = None, [len(sample.encoded["input_ids"]) for sample in samples]
        stock_tokens = sum(lengths) if template.padding_free else len(lengths) * max(lengths)
        media = [pool.media_of(s.encoded) for s in samples] if savings.towers or savings.prefix else []
        if savings.towers:
            for sample in samples:
                sample.encoded = hollow(sample.encoded)
        if savings.prefix:
            rows = [
                Row.of(sample.encoded["input_ids"], sample.encoded["labels"], own, self._media_tokens)
                for sample, own in zip(samples, media, strict=True)
            ]
            packing = Packing.if_worthwhile(rows, stock_tokens, options["device"])
        if packing:
            _, batch = stock([_text_of(sample) for sample in samples], template, **options)
            inputs = _packed_inputs(packing, [samples[index].encoded for index in packing.leaders], template)
            inputs, media = to_device(inputs, options["device"]), [media[index] for index in packing.leaders]
        else:
            inputs, batch = stock(samples, template, **options)
        batch.omni_plan = Plan(packing, media if savings.towers else None, savings.logits, savings.old_pass)
        self._stock_tokens += stock_tokens
        self._tokens += packing.tokens if packing else stock_tokens
        return inputs, batch

    def score(self, stock: Callable[..., Scores], model: Any, inputs: Any, batch: Any, entropy: bool) -> Scores:
        """`stock` scores a micro-batch that is laid out as ms-swift has it."""
        plan = plan_of(batch)
        with contextlib.ExitStack() as stack:
            if plan.media is not None:
                stack.enter_context(self._towers[id(self._thinker(model))].reading(plan.media))
            if packing := plan.packing:
                stack.enter_context(packing.running(self._thinker(model)))
                targets, mask = packing.targets, batch.completion_mask
                logps, entropies = self._trainer._get_logps_via_local_forward(
                    model, inputs, targets.shape[1], targets, compute_entropy=entropy
                )
                return packing.unfold(logps, mask), packing.unfold(entropies, mask) if entropy else None
            if plan.last_logits:
                stack.enter_context(last_logits_only(self._thinker(model).lm_head, batch.logits_to_keep + 1))
            return stock(model, inputs, batch, compute_entropy=entropy)

    def take_metrics(self, steps: int) -> dict[str, float]:
        """This rank's, since the last call."""
        if not self._tokens:
            return {}
        metrics = {"omni/token_ratio": self._stock_tokens / self._tokens}
        self._tokens = self._stock_tokens = 0
        if self._savings.towers:
            towers = [tower for both in self._towers.values() for tower in both]
            metrics["omni/tower_clips"] = sum(tower.clips_run for tower in towers) / steps
            for tower in towers:
                tower.clips_run = 0
        return metrics


def _text_of(sample: Any) -> Any:
    """Enough for ms-swift to make the masks, without working out the same positions for every row."""
    text = copy.copy(sample)
    text.encoded = {name: sample.encoded[name] for name in _TEXT if name in sample.encoded}
    return text


def _packed_inputs(packing: Packing, leaders: list[dict[str, Any]], template: Any) -> dict[str, Any]:
    positions = [template.data_collator([dict(leader)])["position_ids"][:, 0] for leader in leaders]
    media = template._data_collator_mm_data([dict(leader) for leader in leaders])
    media.pop("video_second_per_grid", None)  # only positions depend on it
    return media | packing.lay_out(positions)
