"""The patches that Megatron needs to train on a CPU.

They must be applied before Megatron is imported, so a plugin file would come too late.
"""

import contextlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.patches.cpu import cpu_accelerate_state, plain_layers
from swift_omni_grpo.utils.upstream import on_cpu, replace, resolve, wrap

_SHARES = ("output_split_sizes", "input_split_sizes")
_FACTORIES = ("tensor", "as_tensor", "empty", "empty_like", "zeros", "ones", "full", "arange", "rand", "randn")


def adapt_megatron_to_cpu() -> None:
    """Apply the patches that Megatron needs if the run is on a CPU."""
    if on_cpu():
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # its small fusions would take minutes to compile
        cpu_as_cuda()
        cpu_transformer_engine()
        cpu_accelerate_state()


def _cuda_to_cpu(device: object) -> Any:
    return "cpu" if isinstance(device, str | torch.device) and str(device).startswith("cuda") else device


@patch("torch.cuda:current_device", "megatron-core 0.16", "it takes a device")
def cpu_as_cuda(target: str) -> None:
    """Megatron hard-codes CUDA for its tensors, streams and random state."""

    def placed_on_cpu(original: Original, *args: object, **kwargs: object) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _cuda_to_cpu(kwargs["device"])
        return original(*map(_cuda_to_cpu, args), **kwargs)

    resolve("torch.jit._state:disable")()  # TorchScript cannot read the wrappers
    for name in (*_FACTORIES, "Tensor.to", "nn.Module.to"):
        wrap(f"torch:{name}")(placed_on_cpu)

    @wrap("torch:Tensor.type")
    def _(original: Original, tensor: torch.Tensor, dtype: torch.dtype | str | None = None, **options: object) -> Any:
        """Report a CUDA type name, by which Megatron's optimizers recognise a parameter's precision."""
        if dtype is None:
            return original(tensor).replace("torch.", "torch.cuda.")
        return original(tensor, dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype, **options)

    @wrap("torch.distributed:all_to_all_single")
    def _exchange(original: Original, *args: object, **kwargs: Any) -> Any:
        """Convert the split sizes to lists, which Megatron does only when it moves them off a GPU."""
        shares = {name: kwargs[name].tolist() for name in _SHARES if isinstance(kwargs.get(name), torch.Tensor)}
        return original(*args, **kwargs | shares)

    replace("torch:Tensor.cuda", lambda tensor, *_, **__: tensor)
    replace(target, lambda: "cpu")
    replace("torch.cuda:Stream", _Stream)
    replace("torch.cuda:current_stream", _Stream)
    replace("torch.cuda:stream", lambda _: contextlib.nullcontext())
    replace("torch.cuda:synchronize", _nothing)
    for module in ("torch.cuda", "torch.cuda.random"):  # Megatron keeps the CPU's state beside this one
        replace(f"{module}:get_rng_state", lambda *_, **__: torch.empty(0, dtype=torch.uint8))
    replace("torch.cuda:set_rng_state", _nothing)


@patch("sys:modules", "mcore-bridge 1.6", "it can build Megatron's own layers")
def cpu_transformer_engine(target: str) -> None:
    """Every model is built from Transformer Engine, which exists only for CUDA."""
    unused = type("Unused", (), {})  # FP8's classes, which Megatron subclasses or tests for
    layers = ("RMSNorm", "Linear", "LayerNormLinear", "GroupedLinear", "DotProductAttention")
    # Megatron falls back to torch for each name that is missing here.
    contents: dict[str, dict[str, Any]] = {
        "": {"__version__": "1.12.0"},
        ".common": {},
        ".common.recipe": {"DelayedScaling": unused},
        ".pytorch": {name: getattr(plain_layers, name) for name in layers},
        ".pytorch.cpp_extensions": {"cast_to_fp8": None},
        ".pytorch.distributed": {"CudaRNGStatesTracker": unused, "activation_recompute_forward": None},
        ".pytorch.optimizers": {"FusedAdam": plain_layers.FusedAdam, "FusedSGD": torch.optim.SGD},
        ".pytorch.float8_tensor": {"Float8Tensor": unused},
        ".pytorch.fp8": {"FP8GlobalStateManager": SimpleNamespace(is_fp8_enabled=bool), "fp8_autocast": None},
    }
    for suffix, members in contents.items():
        name = f"transformer_engine{suffix}"
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(members, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _nothing(*_: object, **__: object) -> None: ...


class _Stream:
    """A CUDA stream that does nothing, since a CPU runs everything in order."""

    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self
