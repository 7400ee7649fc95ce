"""Checks a recipe against the machine's packages and GPUs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from swift.utils import get_device_count

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor import environment
from swift_omni_grpo.tools.doctor.findings import Check, Findings, error, warning
from swift_omni_grpo.tools.doctor.run_config import RunConfig
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.versions import INSTALL_MEGATRON
from swift_omni_grpo.utils.wording import plural

_QUANTIZERS = {"bnb": "bitsandbytes", "hqq": "hqq", "quanto": "optimum-quanto"}


def check_needs(run: RunConfig) -> Findings:
    """Check that the packages which the recipe needs are installed, and that torch's CUDA fits the machine."""
    args = run.args
    modules = _megatron_modules(run) if is_megatron(args) else {}
    if args.attn_impl == "flash_attention_2" or (args.attn_impl == "flash_attn" and not modules):
        modules["flash_attn"] = f"attn_impl {args.attn_impl}", "Install it."
    if package := _QUANTIZERS.get(args.quant_method):
        modules[package.partition("-")[0]] = f"quant_method {args.quant_method}", f"Run: pip install {package}"
    for module, (user, remedy) in modules.items():
        if find_spec(module) is None:
            yield error("missing-package", f"{user} needs {module}, which is not installed.", remedy)
    if is_megatron(args) and run.on_cpu and args.context_parallel_size > 1:
        yield error("devices", "Context parallelism needs GPUs.", "Remove context_parallel_size.")
    if not run.on_cpu:
        yield from environment.check_cuda(torch.version.cuda, environment.driver_cuda(), environment.toolkit_cuda())


def _megatron_modules(run: RunConfig) -> dict[str, tuple[str, str]]:
    """Return the modules that Megatron needs, each with what needs it and how to install it."""
    needs = dict.fromkeys(("megatron", "mcore_bridge"), ("`megatron rlhf`", INSTALL_MEGATRON))
    if not run.on_cpu:
        needs["transformer_engine"] = "Megatron on a GPU", "Run: pip install 'transformer-engine[pytorch]'"
        flash = run.args.attention_backend.startswith("flash") and run.args.vit_attn_impl in (None, "flash_attention_2")
        if flash and run.is_multimodal:
            needs["flash_attn"] = "The towers' default attention", "Install it, or set vit_attn_impl: sdpa."
    return needs


@dataclass(frozen=True)
class Processes:
    """The number of trainer processes, on one node and on all nodes."""

    per_node: int
    total: int

    @classmethod
    def of(cls, environ: Mapping[str, str], gpus: int) -> "Processes":
        """Return the processes that `swift` would start, or that another launcher has started."""
        if "NPROC_PER_NODE" not in environ and "NNODES" not in environ:
            return cls(_positive(environ, "LOCAL_WORLD_SIZE"), _positive(environ, "WORLD_SIZE"))
        automatic = environ.get("NPROC_PER_NODE") in ("gpu", "auto")
        per_node = max(gpus, 1) if automatic else _positive(environ, "NPROC_PER_NODE")
        return cls(per_node, per_node * _positive(environ, "NNODES"))


def _positive(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "1").partition(":")[0].strip()  # torchrun takes MIN:MAX nodes
    if not text.isdecimal() or not int(text):
        raise ConfigError(f"{name} is {environ[name]!r}. It must be a whole number above 0.")
    return int(text)


def check_devices(run: RunConfig, taken: list[str]) -> Check[Processes]:
    """Check the processes against the GPUs, and return them. `taken` are the GPUs of the recipe's own server."""
    args = run.args
    gpus = [] if run.on_cpu else (yield from _visible_gpus(taken))
    left = len([gpu for gpu in gpus if gpu not in taken])
    # Beside a server, `omni-grpo train` starts a process on each GPU that is left, and hides any spare ones.
    default = {"NPROC_PER_NODE": str(left)} if taken and left else {}
    processes = Processes.of(default | dict(os.environ), left)
    if not gpus:
        return processes
    if not run.trains:
        yield from _check_server(args.vllm_tensor_parallel_size, args.vllm_data_parallel_size, left)
    elif taken and processes.per_node > left:
        yield error(
            "process-count",
            f"The trainer needs {plural(processes.per_node, 'GPU')}, and the server, on {','.join(taken)}, leaves it "
            f"{left}.",
            "Lower NPROC_PER_NODE, or give the server fewer in OMNI_GRPO_SERVER_DEVICES.",
        )
    elif not (taken or args.use_ray):
        if is_megatron(args) or os.environ.get("SWIFT_SINGLE_DEVICE_MODE") == "1":
            left = min(left, processes.per_node)  # spare GPUs just idle
        strict = next((key for key in ("deepspeed", "fsdp", "use_vllm") if getattr(args, key, None)), None)
        yield from check_trainer(processes.per_node, left, strict)
    return processes


def _visible_gpus(taken: list[str]) -> Check[list[str]]:
    """Return the GPUs that a run may use, and check that torch sees them and those `taken` by the server."""
    found = get_device_count()
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if not found:
        yield warning(
            "no-gpu",
            "torch sees no GPU on this machine.",
            "Run the doctor where the job will run, or set use_cpu: true to train on the CPU.",
        )
    elif found < len(named):
        yield error(
            "devices",
            f"CUDA_VISIBLE_DEVICES names {plural(len(named), 'GPU')}, and torch sees {found}.",
            "Name each GPU once, and only those that nvidia-smi lists.",
        )
    elif not named and (absent := [gpu for gpu in taken if gpu.isdecimal() and int(gpu) >= found]):
        text = f"OMNI_GRPO_SERVER_DEVICES names GPU {absent[0]}, and this machine has {plural(found, 'GPU')}."
        yield error("devices", text, "GPUs are numbered from 0.")
    return named or [str(index) for index in range(found)]


def check_trainer(processes: int, gpus: int, one_each_for: str | None) -> Findings:
    """Check that a node's processes can share its GPUs.

    Given spare GPUs, ms-swift splits each process's model over them. `one_each_for` is a key that forbids that.
    """
    problem = f"The trainer has {plural(processes, 'process')} a node (NPROC_PER_NODE) and {plural(gpus, 'GPU')}"
    remedy = f"Set NPROC_PER_NODE to {gpus}, or give it {plural(processes, 'GPU')} in CUDA_VISIBLE_DEVICES."
    if gpus % processes:
        yield error("process-count", f"{problem}, which they cannot share evenly.", remedy)
    elif gpus > processes and one_each_for:
        yield error("process-count", f"{problem}. With {one_each_for}, each process must have exactly one.", remedy)


def _check_server(tensor_parallel: int, data_parallel: int, gpus: int) -> Findings:
    needed = tensor_parallel * data_parallel
    if needed != gpus:
        yield (error if needed > gpus else warning)(
            "devices",
            f"The server has {plural(gpus, 'GPU')} and takes {needed}: vllm_tensor_parallel_size {tensor_parallel} x "
            f"vllm_data_parallel_size {data_parallel}.",
            "Change one of the two, or the server's devices.",
        )
