"""Checks what a recipe asks for against what its model can do, and lists the optimizations that a run would use."""

from swift_omni_grpo.compute.optimizations import Facts, for_megatron, for_transformers, has_teacher
from swift_omni_grpo.compute.towers import has_dropout
from swift_omni_grpo.tools.doctor.findings import OPTIMIZATIONS, Findings, error, note, warning
from swift_omni_grpo.tools.doctor.run_config import RunConfig
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.versions import installed
from swift_omni_grpo.utils.wording import on_and_off


def check_routing_replay(run: RunConfig) -> Findings:
    """Yield an error for each thing in the run that rules out OMNI_GRPO_ROUTING_REPLAY, if that is set."""
    args, settings = run.args, run.settings
    if not settings.routing_replay or args.rlhf_type != "grpo":
        return
    if is_megatron(args):
        text = "OMNI_GRPO_ROUTING_REPLAY is for `swift rlhf`."
        yield error("routing-replay", text, "Unset it. Under Megatron, ms-swift has router_replay_mode: R3.")
        return
    vllm = installed("vllm") or ""
    obstacles = {
        "a model without experts": args.model_info and not args.model_info.is_moe_model,
        "a multimodal model outside transformers' common interface": run.is_opaque,
        "vLLM 0.29 to 0.31, which report experts in another form": vllm.startswith(("0.29.", "0.30.", "0.31.")),
        "use_vllm: false": not args.use_vllm,
        "sequence parallelism": args.sequence_parallel_size > 1,
        "a teacher": args.teacher_model or args.teacher_model_server,
        "torch_compile": args.torch_compile,
        "OMNI_GRPO_COMPLETION_LOGITS=false": not settings.completion_logits,
    }
    for cause in filter(obstacles.get, obstacles):
        yield error("routing-replay", f"OMNI_GRPO_ROUTING_REPLAY does not work with {cause}.", "Unset it.")


def check_thinking(run: RunConfig) -> Findings:
    """Warn if the recipe asks for <think> from a checkpoint that was trained without thinking."""
    args, spec = run.args, run.spec
    rewards_it = "omni_format" in args.reward_funcs and "think" in run.settings.format_tags
    asks = rewards_it or "<think>" in (args.system or "")
    if asks and spec.without_thinking and spec.without_thinking in (args.model or ""):
        yield warning(
            "thinking",
            f"{args.model} is {spec.title}'s checkpoint without thinking, and the recipe asks it for <think>.",
            "Ask for <answer> alone, with OMNI_GRPO_FORMAT_TAGS: answer; or train the Thinking checkpoint.",
        )


def list_optimizations(run: RunConfig, processes: int) -> Findings:
    """Yield a note of the optimizations that the run would use, by the trainers' own rules."""
    args, spec = run.args, run.spec
    if is_megatron(args):
        dropout = args.tuner_type == "lora" and args.lora_dropout > 0
        yield note(
            OPTIMIZATIONS, on_and_off(for_megatron(args, run.is_multimodal, spec, run.settings, dropout).by_title())
        )
        return
    if (model := run.meta_model) is None:
        yield note(OPTIMIZATIONS, "The run lists them: transformers has no class for this model.")
        return
    steps = args.gradient_accumulation_steps or 1
    per_rollout = args.steps_per_generation or steps
    if args.generation_batch_size:
        per_rollout = args.generation_batch_size // (args.per_device_train_batch_size * processes)
    facts = Facts(
        multimodal=run.is_multimodal,
        sequence_parallel=args.sequence_parallel_size > 1,
        teacher=has_teacher(args),
        reuses_rollouts=args.num_iterations > 1 or steps % max(per_rollout, 1) != 0,
        dropout=has_dropout(spec.core(model)) or (args.tuner_type == "lora" and args.lora_dropout > 0),
        trains_towers=spec.reads_media and not (args.freeze_vit and args.freeze_aligner),
    )
    lines = on_and_off(for_transformers(args, spec, model, facts, run.settings).by_title())
    yield note(OPTIMIZATIONS, lines if spec.packs_media else f"{lines}\nThe first rollout probes the model for them.")
