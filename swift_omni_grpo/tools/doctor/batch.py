"""Checks that the batch sizes fit the processes, and that the rows fill a batch."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

from swift.arguments import RLHFArguments

from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.tools.doctor.findings import Check, Fatal, Findings, cause, error, note, warning
from swift_omni_grpo.tools.doctor.parallelism import check_model_split
from swift_omni_grpo.tools.doctor.run_config import RunConfig, TrainerArguments
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.wording import plural

_RESIZE = "Change global_batch_size, micro_batch_size or num_generations."
_COUNTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "vllm_tensor_parallel_size",
    "micro_batch_size", "global_batch_size", "tensor_model_parallel_size", "pipeline_model_parallel_size",
    "context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size",
)  # fmt: skip


@dataclass(frozen=True)
class Batch:
    """The number of rows that one batch takes, and the arithmetic behind it in words."""

    rows: int
    arithmetic: str


def batch_of(rlhf_type: str, sizes: TrainerArguments, processes: int) -> Batch:
    """Return the batch of GRPO or PPO under `swift rlhf`, from arguments whose generation batch is filled in."""
    if rlhf_type == "grpo":
        total, group = sizes.generation_batch_size, sizes.num_generations
        return Batch(total // group, f"a generation batch of {total} completions / num_generations {group}")
    size = sizes.per_device_train_batch_size
    steps = sizes.gradient_accumulation_steps or math.ceil(16 / size / processes)  # ms-swift's default
    factors = f"per_device_train_batch_size {size} x gradient_accumulation_steps {steps}"
    return Batch(size * steps * processes, f"{factors} x {plural(processes, 'process')}")


def check_row_count(rows: int, batch: Batch) -> Findings:
    """Check that the training set fills one batch."""
    if rows < batch.rows:
        yield error(
            "too-few-rows",
            f"The training set has {plural(rows, 'row')}, fewer than one batch of {batch.rows} ({batch.arithmetic}). "
            "An incomplete batch is dropped, so no step would run.",
            f"Add rows, make the batch smaller, or repeat the rows with `FILE#{batch.rows}` as the data set.",
        )


def check_batch(run: RunConfig, processes: int) -> Check[Batch | None]:
    """Check the batch sizes, and return the rows that one batch takes, where an incomplete batch is dropped."""
    args = run.args
    if args.use_ray:
        yield note("skipped", "Ray places the processes, so the batch arithmetic was not checked.")
        return None
    if small := [key for key in _COUNTS if getattr(args, key, None) is not None and getattr(args, key) < 1]:
        raise Fatal("bad-value", f"{' and '.join(small)} must be 1 or more.", "Correct the value.")
    if args.vllm_mode == "colocate" and processes % args.vllm_tensor_parallel_size:
        yield error(
            "process-count",
            f"vllm_tensor_parallel_size {args.vllm_tensor_parallel_size} does not divide the trainer's "
            f"{plural(processes, 'process')}, in which a colocated vLLM runs.",
            "Change it, or NPROC_PER_NODE.",
        )
    if is_megatron(args):
        yield from check_model_split(args, run.model_config)
        return (yield from _check_megatron(args, processes))
    if args.rlhf_type == "ppo":
        return batch_of("ppo", args, processes)
    if args.rlhf_type != "grpo":
        return None
    layout = advice(args.per_device_train_batch_size, args.gradient_accumulation_steps, args.num_generations, processes)
    if layout and run.settings.shared_prefix and not run.is_opaque:
        cost, _, remedy = layout.partition(". ")
        yield warning("layout", f"{cost}.", remedy)
    sizes = SimpleNamespace(**vars(args) | {"world_size": processes})  # on the arguments, it is read-only
    try:
        RLHFArguments._init_generation_batch_params(sizes)  # it fills in the sizes that the recipe leaves out
    except ValueError as problem:
        yield error(
            "batch",
            cause(problem),
            f"The generation batch is per_device_train_batch_size {args.per_device_train_batch_size} x "
            f"{plural(processes, 'process')} x steps_per_generation (by default gradient_accumulation_steps, "
            f"{args.gradient_accumulation_steps}). It, and an evaluation's batch, must hold whole groups.",
        )
    return batch_of("grpo", sizes, processes)


def _check_megatron(args: TrainerArguments, processes: int) -> Check[Batch | None]:
    """Check that the processes and batch sizes fit the parallelism, and return the fewest rows that a step needs."""
    stages = args.pipeline_model_parallel_size
    replica = args.tensor_model_parallel_size * stages * args.context_parallel_size
    experts = args.expert_model_parallel_size * args.expert_tensor_parallel_size * stages
    sizes = {"Tensor x pipeline x context": replica, "Expert x expert tensor x pipeline": experts}
    for kinds, size in sizes.items():
        if processes % size:
            raise Fatal(
                "process-count",
                f"{kinds} parallelism takes {size} processes a replica, and there are {processes}.",
                "Set NPROC_PER_NODE x NNODES to a multiple of that.",
            )
    replicas = processes // replica
    if args.global_batch_size % (args.micro_batch_size * replicas):
        step = f"micro_batch_size {args.micro_batch_size} x {plural(replicas, 'data-parallel replica')}"
        yield error("batch", f"global_batch_size {args.global_batch_size} is no multiple of {step}.", _RESIZE)
    if args.rlhf_type != "grpo" or not args.generation_batch_size:
        return None
    rollouts = {"A rollout": (args.generation_batch_size, args.num_generations)}
    if args.val_dataset or args.split_dataset_ratio:
        rollouts["An evaluation"] = args.global_batch_size, args.num_generations_eval or args.num_generations
    for what, (size, group) in rollouts.items():
        if size % processes or size % group:
            text = f"{what} has {size} completions, which must fill groups of {group} and split over {processes} ranks."
            yield error("batch", text, _RESIZE)
            continue
        try:
            args.validate_batch_dp_alignment(size, group, replicas, args.micro_batch_size, processes)
        except ValueError as problem:
            yield error("batch", f"{what} does not fit: {cause(problem)}", _RESIZE)
    # Megatron's loader starts over when it runs dry, so it needs only one micro-batch for each replica.
    return Batch(args.micro_batch_size * replicas, f"micro_batch_size {args.micro_batch_size} x {replicas} replicas")
