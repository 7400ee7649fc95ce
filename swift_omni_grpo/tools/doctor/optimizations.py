"""Lists the optimizations that a recipe's run would use, by the trainers' own rules."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from swift_omni_grpo.compute.optimizations import Facts, Optimizations, has_teacher
from swift_omni_grpo.compute.towers import has_dropout
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.tools.doctor.checkpoint import skeleton
from swift_omni_grpo.tools.doctor.findings import OPTIMIZATIONS, Finding, note
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.wording import on_and_off

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import TrainerArguments


def list_optimizations(args: "TrainerArguments") -> Iterator[Finding]:
    if not (args.model_dir and args.model_info):
        return
    spec = spec_of(args)
    if is_megatron(args):
        yield note(OPTIMIZATIONS, on_and_off(Optimizations.for_megatron(args, spec).by_title()))
        return
    if (model := skeleton(Path(args.model_dir))) is None:
        yield note(OPTIMIZATIONS, "The run lists them: transformers has no class for this model.")
        return
    steps = args.gradient_accumulation_steps or 1
    per_rollout = args.steps_per_generation or steps
    if args.generation_batch_size:
        per_rollout = args.generation_batch_size // (args.per_device_train_batch_size * args.global_world_size)
    facts = Facts(
        multimodal=args.model_meta.is_multimodal,
        sequence_parallel=args.sequence_parallel_size > 1,
        teacher=has_teacher(args),
        multi_turn=bool(args.multi_turn_scheduler),
        reuses_rollouts=args.num_iterations > 1 or steps % max(per_rollout, 1) != 0,
        dropout=has_dropout(spec.core(model)) or (args.tuner_type == "lora" and args.lora_dropout > 0),
        trains_towers=spec.reads_media and not (args.freeze_vit and args.freeze_aligner),
    )
    lines = on_and_off(Optimizations.for_transformers(args, spec, model, facts).by_title())
    yield note(OPTIMIZATIONS, lines if spec.packs_media else f"{lines}\nThe first rollout probes the model for them.")
