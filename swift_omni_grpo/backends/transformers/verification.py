"""Finds out which optimizations a trainer may use: from its recipe, from probes of its model, and from each rollout."""

from collections.abc import Callable, Iterator, Sequence

from accelerate.utils import gather_object, is_peft_model
from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.backends.planning import Planner
from swift_omni_grpo.backends.runner import Runner, reusing_features
from swift_omni_grpo.backends.transformers import probes
from swift_omni_grpo.compute import optimizations
from swift_omni_grpo.compute.attention import other_attention
from swift_omni_grpo.compute.encoders import PlaceholderMismatch
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.compute.optimizations import ALL, NEED_THE_HEAD, NEED_THE_TOWERS, Name, Optimizations
from swift_omni_grpo.compute.packing import Packing
from swift_omni_grpo.compute.towers import Tower, has_dropout, is_trained
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media.reach import remedy
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.upstream import logger

Failure = tuple[tuple[Name, ...], str]  # what is ruled out, and by what
_ALTERS_LOGITS: Failure = NEED_THE_HEAD, "a model that alters its head's logits"


def from_recipe(trainer: GRPOTrainer, settings: Settings) -> Optimizations:
    """Return the optimizations that the trainer's flags and model allow, and warn of a wasteful batch layout."""
    args, model, spec = trainer.args, trainer.model, spec_of(trainer.template)
    facts = optimizations.Facts(
        multimodal=trainer.is_multimodal,
        sequence_parallel=trainer.template.sequence_parallel_size > 1,
        teacher=trainer._has_teacher_explicit(),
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


def probed(allowed: Optimizations, trainer: GRPOTrainer, towers_of: Callable[..., Sequence[Tower]]) -> Optimizations:
    """Return `allowed` without the optimizations that the model fails on small inputs.

    All ranks must call it, without gradients or dropout, after DeepSpeed has wrapped the model.
    """
    model, spec, planner = trainer.model, spec_of(trainer.template), Planner(trainer.template, trainer.args.device)
    failures: list[Failure] = []
    try:
        if spec.reads_media:
            failures += _on_media(trainer, planner, towers_of(model))
        elif probes.changes_its_logits(model, spec, planner.dummy_inputs()):
            failures.append(_ALTERS_LOGITS)
        elif "prefix" in allowed and not probes.packs_alike(model, spec, trainer.args.device):
            failures.append((("prefix",), "a model that gives packed rows other log-probs"))
    except PlaceholderMismatch as mismatch:
        if mismatch.too_few:
            raise ConfigError(f"Media would not reach the model: {mismatch}. {remedy(trainer.template)}") from mismatch
        failures.append((ALL, f"a probe in which {mismatch}"))
    except Exception as error:  # any family comes here, and stock ms-swift may train it well
        logger.warning("The model failed the probe of its spec, and is trained as in stock ms-swift.", exc_info=error)
        failures.append((ALL, f"a probe that raised {type(error).__name__}: {error!s:.200}"))
    for names, cause in gather_object(failures):
        allowed = allowed.without(names, cause)
    return allowed


def for_rollout(allowed: Optimizations, trainer: GRPOTrainer, samples: list[OmniSample]) -> Optimizations:
    """Return `allowed` without the optimizations that this rollout's samples rule out. All ranks must call it."""
    spec, causes = spec_of(trainer.template), []
    if allowed and any(gather_object([any(sample.build_teacher_view() for sample in samples)])):
        allowed = allowed.without(optimizations.NEED_PLAIN_ADVANTAGES, "a teacher_prompt or teacher_images column")
    if trainer.dynamic_num_samples:  # ms-swift then cuts up the micro-batches
        causes.append("a scheduler that returns several samples for a request")
    for kind in ("image", "audio", "video"):
        if kind not in spec.kinds and any(getattr(sample, f"{kind}s") for sample in samples):
            causes.append(f"rows with {kind}s, which this model's spec does not cover")
    for cause in gather_object(causes) if allowed else ():
        allowed = allowed.without(ALL, cause)
    return allowed


def _on_media(trainer: GRPOTrainer, planner: Planner, towers: Sequence[Tower]) -> Iterator[Failure]:
    """Yield the optimizations whose pass over a row with media differs from the model's own."""
    model, spec, sample = trainer.model, spec_of(trainer.template), planner.probe_sample()
    inputs = planner.inputs_of([sample])
    with probes.tracing(model, spec) as stock:
        logits = model(**inputs, use_cache=False).logits
    if logits.shape[1] != len(sample["input_ids"]):
        yield ALL, "a model that expands media inside its forward pass"
        return
    if stock.alters(logits):
        yield _ALTERS_LOGITS
    media, text = planner.pool.media_of(sample), planner.pool.without_values(sample)
    with probes.tracing(model, spec) as ours, reusing_features(towers, [media], inputs["input_ids"]):
        model(**planner.inputs_of([text]), use_cache=False)
    if name := ours.input_unlike(stock):
        yield NEED_THE_TOWERS, f"a model whose `{name}` does not follow from its media's embeddings"
    elif not (stock.alters(logits) or other_attention(model, spec)):
        plan = planner.packed(Packing([planner.row(text, media)], trainer.args.device), [text], reuses=True)
        with probes.tracing(model, spec) as packed:
            logps, own = Runner(model, spec, Head(), towers).score(model, plan).logps, logits[0, plan.predictors]
        if not stock.has_pattern_of(plan):
            yield ("prefix",), "attention among a prompt's tokens that the spec does not describe"
        elif not (packed.has_positions_of(stock) and probes.scores_alike(logps, own, plan, spec.head(model))):
            yield ("prefix",), "a model that gives packed rows other positions or log-probs"
