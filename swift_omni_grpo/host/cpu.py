"""What vLLM and DeepSpeed need to train on a CPU. None of it is applied on a machine with an accelerator."""

import importlib.util
import os
from typing import Any

import torch

from swift_omni_grpo.utils.host import patch, replace, seam, wrap


def on_cpu() -> bool:
    return seam("swift.utils:get_device_count")() == 0


def adapt_arguments_to_cpu(args: Any) -> None:
    if not on_cpu():
        return
    if hasattr(args, "_check_device_count"):
        cpu_device_count()
    if getattr(args, "sleep_level", 0):
        seam("swift.utils:get_logger")().warning("vLLM cannot sleep on a CPU; using --sleep_level 0.")
        args.sleep_level = 0
    if getattr(args, "deepspeed", None):
        cpu_deepspeed()
    if getattr(args, "resume_from_checkpoint", None):
        cpu_numbered_device()


def adapt_vllm_to_cpu() -> None:
    if seam("vllm.platforms:current_platform").is_cpu():
        cpu_plain_linear()
        cpu_plain_experts()
        cpu_repacked_experts()
        cpu_unpinned_memory()


@patch
def cpu_device_count() -> None:
    """`swift rollout` counts accelerators, and refuses to start with none."""
    replace("swift.arguments.deploy_args:RolloutArguments._check_device_count", lambda args: None)


@patch
def cpu_numbered_device() -> None:
    """With several ranks, transformers loads the optimizer onto "cpu:0", a place that torch.load does not know."""
    torch.serialization.register_package(
        99, lambda storage: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


@patch
def cpu_plain_linear() -> None:
    """vLLM packs each linear layer for oneDNN or AMX and drops the weight that a sync must overwrite."""

    def dispatch(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    replace("vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm", dispatch)


@patch
def cpu_plain_experts() -> bool:
    """vLLM 0.23 repacks experts on AVX-512 and AMX, and its plain path builds a layer at run time, which raises."""
    name = "vllm.model_executor.layers.fused_moe.cpu_fused_moe"
    if importlib.util.find_spec(name) is None:
        return False

    def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up

    seam(f"{name}:_CPU_MOE_ACT_FN")[seam(f"{name}:MoEActivation.SILU")] = silu_and_mul
    replace(f"{name}:CPUFusedMOE.check_grouped_gemm", lambda moe, layer: (False, "none"))
    replace("vllm._custom_ops:_supports_onednn", False)
    return True


@patch
def cpu_repacked_experts() -> bool:
    """vLLM 0.32 has only packed experts on a CPU, and packs them at the first load alone."""
    if importlib.util.find_spec("vllm.model_executor.layers.fused_moe.cpu_fused_moe") is not None:
        return False

    @wrap("vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod._setup_kernel")
    def _(original: Any, method: Any, *args: Any, **kwargs: Any) -> None:
        method.moe_kernel = None
        original(method, *args, **kwargs)

    return True


@patch
def cpu_unpinned_memory() -> bool:
    """vLLM 0.23 pins memory by default, which needs CUDA; only its own worker processes know better."""
    function = seam("vllm.utils.torch_utils:async_tensor_h2d")
    if function.__defaults__ != (True,):
        return False
    function.__defaults__ = (False,)
    return True


@patch
def cpu_deepspeed() -> None:
    """accelerate refuses DeepSpeed with --use_cpu and picks NCCL without it; gloo's all-gather minds autograd."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

    @wrap("accelerate.state:PartialState._prepare_backend")
    def _backend(original: Any, state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        return original(state, True, *args, **kwargs)

    @wrap("deepspeed.comm.torch:TorchBackend.all_gather_into_tensor")
    def _gather(original: Any, backend: Any, output_tensor: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(backend, output_tensor.detach(), input_tensor.detach(), *args, **kwargs)
        if work is not None:
            work.wait()  # left asynchronous on gloo, gathered weights can be read before they have arrived
        return work

    replace("deepspeed.comm.torch:build_shm_op", lambda: None)  # optional, and a minute of compiling
