"""Checks a recipe against the machine: its packages, its GPUs, and the batch that its processes make."""

import os
from collections.abc import Generator, Iterator
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from swift.arguments import RLHFArguments
from swift.utils import get_device_count
from transformers.utils.versions import require_version

from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor import arithmetic, environment, parallelism
from swift_omni_grpo.tools.doctor.arithmetic import Batch, Processes
from swift_omni_grpo.tools.doctor.findings import Finding, cause, error, note, warning
from swift_omni_grpo.tools.doctor.spelling import Command
from swift_omni_grpo.tools.doctor.vllm_support import config_of, spec_by_name
from swift_omni_grpo.utils.versions import INSTALL_MEGATRON
from swift_omni_grpo.utils.wording import plural

if TYPE_CHECKING:
    from swift.megatron.arguments import MegatronRLHFArguments

    from swift_omni_grpo.tools.doctor.flags import Arguments, TrainerArguments

_QUANTIZERS = {"bnb": "bitsandbytes", "hqq": "hqq", "quanto": "optimum-quanto"}
_COUNTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "vllm_tensor_parallel_size",
    "micro_batch_size", "global_batch_size", "tensor_model_parallel_size", "pipeline_model_parallel_size",
    "context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size",
)  # fmt: skip


def check_needs(args: "Arguments", command: Command) -> Iterator[Finding]:
    """Check that the packages which the recipe needs are installed, and that torch's CUDA fits the machine."""
    modules = _megatrons_needs(args) if command == "megatron rlhf" else {}
    if args.attn_impl == "flash_attention_2" or (args.attn_impl == "flash_attn" and not modules):
        modules["flash_attn"] = f"attn_impl {args.attn_impl}", "Install it."
    if package := _QUANTIZERS.get(args.quant_method):
        modules[package.partition("-")[0]] = f"quant_method {args.quant_method}", f"Run: pip install {package}"
    for module, (user, remedy) in modules.items():
        if find_spec(module) is None:
            yield error("missing-package", f"{user} needs {module}, which is not installed.", remedy)
    if command == "megatron rlhf" and on_cpu(args) and args.context_parallel_size > 1:
        yield error("devices", "Context parallelism needs GPUs.", "Remove context_parallel_size.")
    for needed in getattr(args.model_meta, "requires", ()):
        try:
            require_version(needed)
        except ImportError:
            yield warning("missing-package", f"ms-swift wants {needed} for this model.", f"Run: pip install '{needed}'")
    if not on_cpu(args):
        yield from environment.check_cuda(torch.version.cuda, environment.driver_cuda(), environment.toolkit_cuda())


def _megatrons_needs(args: "MegatronRLHFArguments") -> dict[str, tuple[str, str]]:
    """Return the modules that Megatron needs, each with what needs it and how to install it."""
    needs = dict.fromkeys(("megatron", "mcore_bridge"), ("`megatron rlhf`", INSTALL_MEGATRON))
    if not on_cpu(args):
        needs["transformer_engine"] = "Megatron on a GPU", "Run: pip install 'transformer-engine[pytorch]'"
        flash = args.attention_backend.startswith("flash") and args.vit_attn_impl in (None, "flash_attention_2")
        if flash and getattr(args.model_meta, "is_multimodal", False):
            needs["flash_attn"] = "The towers' default attention", "Install it, or set vit_attn_impl: sdpa."
    return needs


def on_cpu(args: "Arguments") -> bool:
    """Return whether the recipe or its variables ask to run on the CPU."""
    wishes = (os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"), os.environ.get("DS_ACCELERATOR") == "cpu")
    return getattr(args, "use_cpu", False) or any(wishes)


def check_devices(args: "Arguments", command: Command, taken: list[str]) -> Generator[Finding, None, Processes]:
    """Check the processes against the GPUs, and return them. `taken` are the GPUs of the recipe's own server."""
    found = 0 if on_cpu(args) else get_device_count()
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if not on_cpu(args):
        yield from arithmetic.check_visible(named, found)
    gpus = [] if on_cpu(args) else named or [str(index) for index in range(found)]
    left = len([gpu for gpu in gpus if gpu not in taken])
    # Beside a server, `omni-grpo train` starts a process on each GPU that is left, and hides any spare ones.
    default = {"NPROC_PER_NODE": str(left)} if taken and left else {}
    processes = Processes.of(default | dict(os.environ), left)
    if not gpus:
        return processes
    if command == "swift rollout":
        yield from arithmetic.check_server(args.vllm_tensor_parallel_size, args.vllm_data_parallel_size, left)
    elif taken:
        if not named and (absent := [gpu for gpu in taken if gpu.isdecimal() and gpu not in gpus]):
            text = f"OMNI_GRPO_SERVER_DEVICES names GPU {absent[0]}, and this machine has {plural(found, 'GPU')}."
            yield error("devices", text, "GPUs are numbered from 0.")
        yield from arithmetic.check_share(taken, left, processes.per_node)
    elif not args.use_ray:
        if command == "megatron rlhf" or os.environ.get("SWIFT_SINGLE_DEVICE_MODE") == "1":
            left = min(left, processes.per_node)  # spare GPUs just idle
        strict = next((key for key in ("deepspeed", "fsdp", "use_vllm") if getattr(args, key, None)), None)
        yield from arithmetic.check_trainer(processes.per_node, left, strict)
    return processes


def check_batch(
    args: "TrainerArguments", command: Command, processes: Processes
) -> Generator[Finding, None, Batch | None]:
    """Check the batch sizes, and return the rows that one batch takes, where an incomplete batch is dropped."""
    if args.use_ray:
        yield note("skipped", "Ray places the processes, so the batch arithmetic was not checked.")
        return None
    if small := [key for key in _COUNTS if getattr(args, key, None) is not None and getattr(args, key) < 1]:
        yield error("bad-value", f"{' and '.join(small)} must be 1 or more.", "Correct the value.")
        return None
    if args.vllm_mode == "colocate" and processes.total % args.vllm_tensor_parallel_size:
        yield error(
            "process-count",
            f"vllm_tensor_parallel_size {args.vllm_tensor_parallel_size} does not divide the trainer's "
            f"{plural(processes.total, 'process')}, in which a colocated vLLM runs.",
            "Change it, or NPROC_PER_NODE.",
        )
    if command == "megatron rlhf":
        yield from parallelism.check_model_split(args, config_of(args))
        return (yield from parallelism.check_batch(args, processes.total))
    if args.rlhf_type == "ppo":
        return Batch.of_ppo(args.per_device_train_batch_size, args.gradient_accumulation_steps, processes.total)
    if args.rlhf_type != "grpo":
        return None
    yield from _check_layout(args, processes.total)
    sizes = SimpleNamespace(**vars(args) | {"world_size": processes.total})
    try:
        RLHFArguments._init_generation_batch_params(sizes)
    except ValueError as problem:
        yield error(
            "batch",
            cause(problem),
            f"The generation batch is per_device_train_batch_size {args.per_device_train_batch_size} x "
            f"{plural(processes.total, 'process')} x steps_per_generation (by default gradient_accumulation_steps, "
            f"{args.gradient_accumulation_steps}). It, and an evaluation's batch, must hold whole groups.",
        )
    return Batch.of_groups(sizes.generation_batch_size, args.num_generations)


def _check_layout(args: RLHFArguments, ranks: int) -> Iterator[Finding]:
    shares = spec_by_name(args).reads_media or not getattr(args.model_meta, "is_multimodal", True)
    if Settings.load().shared_prefix and shares:
        text = advice(args.per_device_train_batch_size, args.gradient_accumulation_steps, args.num_generations, ranks)
        if text:
            problem, _, remedy = text.partition(". ")
            yield warning("layout", f"{problem}.", remedy)
