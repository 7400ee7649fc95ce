"""Checks Megatron's tensor, expert and pipeline parallelism against the model, the processes and the batch."""

from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.arithmetic import Batch
from swift_omni_grpo.tools.doctor.findings import Finding, cause, error
from swift_omni_grpo.tools.doctor.vllm_rules import check_heads
from swift_omni_grpo.utils.wording import plural

if TYPE_CHECKING:
    from swift.megatron.arguments import MegatronRLHFArguments

_RESIZE = "Change global_batch_size, micro_batch_size or num_generations."


def check_model_split(args: "MegatronRLHFArguments", config: Mapping[str, Any]) -> Iterator[Finding]:
    parts = config_parts(config)
    yield from check_heads(config, "tensor_model_parallel_size", args.tensor_model_parallel_size)
    yield from _check_experts(args, parts["text"])
    yield from _check_stages(args, parts["text"], len(parts["vision"].get("deepstack_visual_indexes") or ()))


def _check_experts(args: "MegatronRLHFArguments", text: Mapping[str, Any]) -> Iterator[Finding]:
    if not (experts := text.get("num_experts") or text.get("num_local_experts")):
        return
    if experts % args.expert_model_parallel_size:
        problem = f"expert_model_parallel_size {args.expert_model_parallel_size} cannot split {experts} experts."
        yield error("tensor-parallel", problem, "Use a divisor of that number.")
    if (width := text.get("moe_intermediate_size") or 0) % args.expert_tensor_parallel_size:
        problem = f"expert_tensor_parallel_size {args.expert_tensor_parallel_size} cannot split experts {width} wide."
        yield error("tensor-parallel", problem, "Use a divisor of that number.")
    if args.expert_tensor_parallel_size > 1 and args.tuner_type != "full":
        problem = "LoRA cannot adapt experts that expert_tensor_parallel_size splits."
        yield error("lora", problem, "Set it to 1, and split them with expert_model_parallel_size.")
    if args.tensor_model_parallel_size > 1 and not args.sequence_parallel:
        problem = "Megatron trains experts under tensor_model_parallel_size only with sequence parallelism."
        yield error("tensor-parallel", problem, "Set sequence_parallel: true.")


def _check_stages(args: "MegatronRLHFArguments", text: Mapping[str, Any], deepstack: int) -> Iterator[Finding]:
    """Check that the pipeline's stages can split the layers.

    The first stage needs at least `deepstack` layers, since it adds one of the vision tower's features to each.
    """
    stages, layers = args.pipeline_model_parallel_size, text.get("num_hidden_layers")
    if stages == 1:
        return
    if args.rlhf_type == "grpo" and (args.virtual_pipeline_model_parallel_size or 1) > 1:
        problem = "ms-swift's GRPO has no virtual pipeline."
        yield error("pipeline", problem, "Remove virtual_pipeline_model_parallel_size.")
    if args.rlhf_type == "grpo" and args.kl_in_reward and args.beta:
        problem = "With kl_in_reward, ms-swift needs log-probs on every rank, and only a pipeline's last stage has any."
        yield error("pipeline", problem, "Set kl_in_reward: false, or pipeline_model_parallel_size: 1.")
    counted = args.account_for_embedding_in_pipeline_split + args.account_for_loss_in_pipeline_split
    if args.pipeline_model_parallel_layout or not layers:
        return
    first, last = args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers
    left, others = layers + counted - (first or 0) - (last or 0), stages - bool(first) - bool(last)
    if left < others or (left % others if others else left):
        yield error(
            "pipeline",
            f"pipeline_model_parallel_size {stages} cannot split the model's {layers} layers: "
            f"{left} are left for {plural(others, 'stage')}.",
            "Change it, or decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers.",
        )
    elif (held := first or left // others - args.account_for_embedding_in_pipeline_split) < deepstack:
        yield error(
            "pipeline",
            f"The first stage has {plural(held, 'layer')}, and the vision tower feeds the first {deepstack}.",
            f"Set decoder_first_pipeline_num_layers to {deepstack} or more.",
        )


def check_batch(args: "MegatronRLHFArguments", processes: int) -> Generator[Finding, None, Batch | None]:
    """Check that the processes and batch sizes fit the parallelism, and return the fewest rows that a step needs."""
    stages = args.pipeline_model_parallel_size
    replica = args.tensor_model_parallel_size * stages * args.context_parallel_size
    experts = args.expert_model_parallel_size * args.expert_tensor_parallel_size * stages
    sizes = {"Tensor x pipeline x context": replica, "Expert x expert tensor x pipeline": experts}
    for kinds, size in sizes.items():
        if processes % size:
            yield error(
                "process-count",
                f"{kinds} parallelism takes {size} processes a replica, and there are {processes}.",
                "Set NPROC_PER_NODE x NNODES to a multiple of that.",
            )
            return None
    replicas = processes // replica
    if args.global_batch_size % (args.micro_batch_size * replicas):
        step = f"micro_batch_size {args.micro_batch_size} x {plural(replicas, 'data-parallel replica')}"
        yield error("batch", f"global_batch_size {args.global_batch_size} is no multiple of {step}.", _RESIZE)
    if args.rlhf_type != "grpo" or not args.generation_batch_size:
        return None
    yield from _check_rollout(args, "A rollout", args.generation_batch_size, args.num_generations, replicas, processes)
    if args.val_dataset or args.split_dataset_ratio:
        group = args.num_generations_eval or args.num_generations
        yield from _check_rollout(args, "An evaluation", args.global_batch_size, group, replicas, processes)
    # Megatron's loader starts over when it runs dry, so it needs only one micro-batch for each replica.
    return Batch(args.micro_batch_size * replicas, f"micro_batch_size {args.micro_batch_size} x {replicas} replicas")


def _check_rollout(
    args: "MegatronRLHFArguments", what: str, size: int, group: int, replicas: int, processes: int
) -> Iterator[Finding]:
    if size % processes or size % group:
        text = f"{what} has {size} completions, which must fill groups of {group} and split over {processes} ranks."
        yield error("batch", text, _RESIZE)
        return
    try:
        args.validate_batch_dp_alignment(size, group, replicas, args.micro_batch_size, processes)
    except ValueError as problem:
        yield error("batch", f"{what} does not fit: {cause(problem)}", _RESIZE)
