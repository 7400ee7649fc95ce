"""The patches that ms-swift, vLLM and DeepSpeed need to train on a CPU. None is applied with an accelerator."""

import contextlib
import importlib.util
import os
import uuid
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.patches.cpu.bidirectional import cpu_bidirectional_images
from swift_omni_grpo.utils.upstream import is_megatron, logger, on_cpu, replace, resolve, wrap

if TYPE_CHECKING:
    from accelerate import PartialState
    from deepspeed.comm.torch import TorchBackend
    from swift.arguments import BaseArguments
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import CPUFusedMOE
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_MEGATRON_ON_A_GPU = ("offload_model", "offload_optimizer", "optimizer_cpu_offload", "use_precision_aware_optimizer")
_SHARED_MEMORY = "vllm.distributed.device_communicators.cpu_communicator:_CPUSHMDistributed._init_cpu_shm"
_QUEUES = "vllm.distributed.device_communicators.shm_broadcast"
_PLAIN_MOE = "vllm.model_executor.layers.fused_moe.cpu_fused_moe"
_MOE = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"


def adapt_arguments_to_cpu(args: "BaseArguments") -> None:
    """On a CPU, apply the patches that these arguments need, and turn off the flags that need a GPU."""
    if not on_cpu():
        return
    if hasattr(args, "_check_device_count"):
        cpu_device_count()
        if spec_of(args).reads_media:  # vLLM's idle threads would spin on the cores that decode the next clips
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if getattr(args, "sleep_level", 0):
        logger.warning("vLLM cannot sleep on a CPU; using --sleep_level 0.")
        args.sleep_level = 0
    if is_megatron(args):
        cpu_random_streams()
        vars(args).update(ddp_backend="gloo", vit_attn_impl="sdpa")
        for flag in filter(vars(args).get, _MEGATRON_ON_A_GPU):
            logger.warning(f"--{flag} needs a GPU; using false.")
            setattr(args, flag, False)
    if getattr(args, "deepspeed", None):
        cpu_deepspeed()
    if getattr(args, "resume_from_checkpoint", None):
        cpu_numbered_device()
    if getattr(args, "quant_method", None) == "bnb":
        cpu_trainable_4bit()


def adapt_vllm_to_cpu() -> None:
    """Apply the patches that vLLM's CPU backend needs. On another platform this does nothing."""
    if resolve("vllm.platforms:current_platform").is_cpu():
        cpu_plain_linear()
        cpu_one_adapter()
        if importlib.util.find_spec(_PLAIN_MOE):
            cpu_plain_experts()
            cpu_reported_experts()
        else:
            cpu_repacked_experts()
        cpu_unpinned_memory()
        cpu_shared_memory_name()
        cpu_idle_queues()
        cpu_bidirectional_images()


@patch("swift.arguments.deploy_args:RolloutArguments._check_device_count", "ms-swift 4.6", "it serves on a CPU")
def cpu_device_count(target: str) -> None:
    """`swift rollout` counts accelerators, and refuses to start with none."""
    replace(target, lambda args: None)


@patch("megatron.core.tensor_parallel.random:CudaRNGStatesTracker.fork", "mcore-bridge 1.6", "it seeds them on a CPU")
def cpu_random_streams(target: str) -> None:
    """Dropout under tensor parallelism forks a random stream that is made only for a GPU."""
    replace(target, lambda *_: contextlib.nullcontext())


@patch("torch.serialization:register_package", "transformers 5.12", "it loads onto plain `cpu`")
def cpu_numbered_device(target: str) -> None:
    """With several ranks, transformers loads the optimizer onto "cpu:0", a place that torch.load does not know."""
    resolve(target)(99, lambda storage: None, lambda storage, place: storage if place.startswith("cpu:") else None)


@patch("bitsandbytes.nn.modules:has_avx512bf16", "bitsandbytes 0.51", "training undoes the repacking")
def cpu_trainable_4bit(target: str) -> None:
    """With AVX512-BF16, the first sampling repacks 4-bit weights for good, for a kernel that has no backward pass."""
    replace(target, lambda: False)


@patch("vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm", "vLLM 0.23, 0.32", "a reload repacks")
def cpu_plain_linear(target: str) -> None:
    """vLLM packs each linear layer for oneDNN or AMX and drops the weight that a sync must overwrite."""

    def dispatch(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    replace(target, dispatch)


@patch("vllm.lora.ops.torch_ops.lora_ops", "vLLM 0.23, 0.32", "it multiplies by adapter")
def cpu_one_adapter(module: str) -> None:
    """vLLM copies an adapter's weights for each token, which takes longer than the model itself."""

    def once(
        original: Original,
        inputs: torch.Tensor,
        weights: torch.Tensor,
        output: torch.Tensor,
        slots: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(inputs, weights, output, slots[:1] if len(weights) == 1 else slots, *args, **kwargs)  # it broadcasts

    for owner in (module, "vllm.lora.punica_wrapper.punica_cpu"):
        for name in ("bgmv_shrink", "bgmv_expand_slice"):
            wrap(f"{owner}:{name}")(once)


@patch(_PLAIN_MOE, "vLLM 0.23", "vLLM 0.32 is the oldest supported")
def cpu_plain_experts(module: str) -> None:
    """vLLM repacks experts on AVX-512 and AMX, and its plain path builds a layer at run time, which raises."""
    silu_and_mul = resolve("vllm.model_executor.layers.activation:SiluAndMul.forward_native")
    resolve(f"{module}:_CPU_MOE_ACT_FN")[resolve(f"{module}:MoEActivation.SILU")] = silu_and_mul
    replace(f"{module}:CPUFusedMOE.check_grouped_gemm", lambda moe, layer: (False, "none"))
    replace("vllm._custom_ops:_supports_onednn", False)


@wrapping(f"{_PLAIN_MOE}:CPUFusedMOE.forward_torch", "vLLM 0.23", "vLLM 0.32 is the oldest supported")
def cpu_reported_experts(original: Original, moe: "CPUFusedMOE", layer: Any, *args: object) -> torch.Tensor:
    """On a CPU, vLLM's routing bypasses its recorder of routed experts, which reports expert 0 for every token."""
    _states, _weights, experts, *_ = args
    if layer.router.capture_fn:
        layer.router.capture_fn(experts)
    return original(moe, layer, *args)


@wrapping(f"{_MOE}._setup_kernel", "vLLM 0.32", "a reload repacks")
def cpu_repacked_experts(
    original: Original, method: "UnquantizedFusedMoEMethod", *args: object, **kwargs: object
) -> None:
    """vLLM has only packed experts on a CPU, and packs them at the first load alone."""
    method.moe_kernel = None
    original(method, *args, **kwargs)


@patch("vllm.utils.torch_utils:async_tensor_h2d", "vLLM 0.23", "vLLM 0.32 is the oldest supported")
def cpu_unpinned_memory(target: str) -> bool:
    """vLLM pins memory by default, which needs CUDA, and turns that off only in its own worker processes."""
    function = resolve(target)
    if function.__defaults__ != (True,):
        return False
    function.__defaults__ = (False,)
    return True


@wrapping(_SHARED_MEMORY, "vLLM 0.23", "the name is a run's own")
def cpu_shared_memory_name(original: Original, shared: "_CPUSHMDistributed") -> Any:
    """All colocated engines with tensor parallelism give their shared memory one name, which a killed run keeps."""
    group, name = shared.communicator.device_group, [f"omni-grpo-{uuid.uuid4().hex}"]
    torch.distributed.broadcast_object_list(name, torch.distributed.get_global_rank(group, 0), group)
    (shared.group_name,) = name
    return original(shared)


@wrapping(f"{_QUEUES}:SpinCondition.__init__", "vLLM 0.23, 0.32", "the wait can be set")
def cpu_idle_queues(original: Original, condition: "SpinCondition", *args: object, **kwargs: object) -> None:
    """After each message vLLM's processes poll for a second, on the cores that the trainer and the decoder need."""
    original(condition, *args, **kwargs)
    condition.busy_loop_s = min(condition.busy_loop_s, 0.002)


@wrapping("accelerate.state:PartialState._prepare_backend", "accelerate 1.16", "it follows torch.distributed")
def cpu_accelerate_state(original: Original, state: "PartialState", cpu: bool = False, *args: object) -> Any:
    """Unless told to use the CPU, accelerate treats each rank as a separate run, and gathers nothing."""
    return original(state, True, *args)


@patch("accelerate.state:PartialState._prepare_backend", "DeepSpeed 0.18", "accelerate runs it on gloo")
def cpu_deepspeed(target: str) -> None:
    """accelerate refuses DeepSpeed with --use_cpu and picks NCCL without it; gloo's all-gather fails under autograd."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    cpu_accelerate_state()

    @wrap("deepspeed.comm.torch:TorchBackend.all_gather_into_tensor")
    def _gather(
        original: Original,
        backend: "TorchBackend",
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> Any:
        work = original(backend, output_tensor.detach(), input_tensor.detach(), *args, **kwargs)
        if work is not None:
            work.wait()  # left asynchronous on gloo, gathered weights can be read before they have arrived
        return work

    replace("deepspeed.comm.torch:build_shm_op", lambda: None)  # optional, and a minute of compiling
