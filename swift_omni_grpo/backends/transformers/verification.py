"""Finds out which optimizations a trainer may use: from its recipe, from probes of its model, and from each rollout."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model
from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.backends.transformers.planning import Packer, collated, dummy_inputs, probe_sample
from swift_omni_grpo.compute import optimizations, proof
from swift_omni_grpo.compute.encoders import PlaceholderMismatch
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.compute.optimizations import ALL, NEED_THE_HEAD, NEED_THE_TOWERS, Name, Optimizations
from swift_omni_grpo.compute.plan import Runner
from swift_omni_grpo.compute.towers import Towers, has_dropout, is_trained
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media.reach import remedy
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.upstream import logger

Failure = tuple[tuple[Name, ...], str]  # what is ruled out, and by what


def from_recipe(trainer: GRPOTrainer, settings: Settings) -> Optimizations:
    """Return the optimizations that the trainer's flags and model allow, and warn of a wasteful batch layout."""
    args, model, spec = trainer.args, trainer.model, spec_of(trainer.template)
    facts = optimizations.Facts(
        multimodal=trainer.is_multimodal,
        sequence_parallel=trainer.template.sequence_parallel_size > 1,
        teacher=trainer._has_teacher_explicit(),
        multi_turn=bool(trainer.multi_turn_scheduler or trainer.enable_server_multi_turn),
        reuses_rollouts=trainer.old_policy(),
        dropout=has_dropout(spec.core(model)),
        trains_towers=spec.reads_media and any(map(is_trained, spec.towers(model))),
    )
    base = model.get_base_model() if is_peft_model(model) else model
    allowed = optimizations.for_transformers(args, spec, base, facts, settings)
    steps = min(args.gradient_accumulation_steps, args.steps_per_generation)
    layout = args.per_device_train_batch_size, steps, args.num_generations, args.world_size
    if "prefix" in allowed and (better := advice(*layout)):
        logger.warning(better)
    return allowed


def probed(allowed: Optimizations, trainer: GRPOTrainer, towers_of: Callable[[Any], Towers]) -> Optimizations:
    """Return `allowed` without the optimizations that the model fails on small inputs.

    All ranks must call it, after DeepSpeed has wrapped the model.
    """
    model, spec = trainer.model, spec_of(trainer.template)
    if spec.packs_media or not ("logits" in allowed or "towers" in allowed):
        return allowed
    was_training = model.training
    failures: list[Failure] = []
    model.eval()
    try:
        with torch.no_grad():
            failures += _on_media(trainer, towers_of(model)) if spec.reads_media else _on_text(trainer, allowed)
    except PlaceholderMismatch as mismatch:
        if mismatch.too_few:
            raise ConfigError(f"Media would not reach the model: {mismatch}. {remedy(trainer.template)}") from mismatch
        failures.append((ALL, f"a probe in which {mismatch}"))
    except Exception as error:  # any family comes here, and stock ms-swift may train it well
        logger.warning("The model failed the probe of its spec, and is trained as in stock ms-swift.", exc_info=error)
        failures.append((ALL, f"a probe that raised {type(error).__name__}: {error!s:.200}"))
    finally:
        model.train(was_training)
    for names, cause in gather_object(failures):
        allowed = allowed.without(names, cause)
    return allowed


def for_rollout(allowed: Optimizations, trainer: GRPOTrainer, samples: list[OmniSample]) -> Optimizations:
    """Return `allowed` without the optimizations that this rollout's samples rule out. All ranks must call it."""
    spec, causes = spec_of(trainer.template), []
    if any(sample.build_teacher_view() for sample in samples):
        causes.append("a teacher_prompt or teacher_images column")
    if trainer.dynamic_num_samples:  # ms-swift then cuts up the micro-batches
        causes.append("a scheduler that returns several samples for a request")
    for kind in ("image", "audio", "video"):
        if kind not in spec.kinds and any(getattr(sample, f"{kind}s") for sample in samples):
            causes.append(f"rows with {kind}s, which this model's spec does not cover")
    for cause in gather_object(causes) if allowed else ():
        allowed = allowed.without(ALL, cause)
    return allowed


def _on_text(trainer: GRPOTrainer, allowed: Optimizations) -> Iterator[Failure]:
    """Yield the optimizations that a probe with text alone rules out."""
    model, spec, device = trainer.model, spec_of(trainer.template), trainer.args.device
    if proof.changes_its_logits(model, spec, dummy_inputs(trainer.template, device)):
        yield NEED_THE_HEAD, "a model that alters its head's logits"
    elif "prefix" in allowed and not proof.packs_alike(model, spec, device):
        yield ("prefix",), "a model that gives packed rows other log-probs"


def _on_media(trainer: GRPOTrainer, towers: Towers) -> Iterator[Failure]:
    """Yield the optimizations whose pass over a row with media differs from the model's own."""
    model, template, device = trainer.model, trainer.template, trainer.args.device
    spec, sample = spec_of(template), probe_sample(template)
    packer, inputs = Packer(template, device), collated(template, device, [dict(sample)])
    with proof.watching(model, spec) as stock:
        logits = model(**inputs, use_cache=False).logits
    if logits.shape[1] != len(sample["input_ids"]):
        yield ALL, "a model that expands media inside its forward pass"
        return
    if stock.alters(logits):
        yield NEED_THE_HEAD, "a model that alters its head's logits"
    media, text = packer.pool.media_of(sample), packer.pool.without_values(sample)
    with proof.watching(model, spec) as ours, towers.reading([media], inputs["input_ids"]):
        model(**collated(template, device, [dict(text)]), use_cache=False)
    if name := ours.input_unlike(stock):
        yield NEED_THE_TOWERS, f"a model whose `{name}` does not follow from its media's embeddings"
    elif not (stock.alters(logits) or proof.other_attention(model, spec)):
        plan = packer.alone(text, media)
        with proof.watching(model, spec) as packed:
            logps, own = Runner(model, spec, Head(), towers).score(model, plan).logps, logits[0, plan.predictors]
        if not stock.has_pattern_of(plan):
            yield ("prefix",), "attention among a prompt's tokens that the spec does not describe"
        elif not (packed.has_positions_of(stock) and proof.scores_alike(logps, own, plan, spec.head(model))):
            yield ("prefix",), "a model that gives packed rows other positions or log-probs"
