"""Transformer Engine's layers and its Adam in plain torch, under its argument and parameter names.

Megatron's own wrappers subclass them, so its sharding, checkpoints and LoRA run as they do on a GPU.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _parameter(values: torch.Tensor, **marks: object) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(values)
    vars(parameter).update(marks)
    return parameter


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def _norm_weight(size: int, options: dict[str, Any]) -> torch.nn.Parameter:
    if options["zero_centered_gamma"] or options.get("normalization", "RMSNorm") != "RMSNorm":
        raise ConfigError("On a CPU, Megatron trains only models with a plain RMSNorm. Train this one on a GPU.")
    return _parameter(torch.ones(size, dtype=options["params_dtype"]), sequence_parallel=options["sequence_parallel"])


class RMSNorm(torch.nn.Module):
    """Transformer Engine's RMSNorm, computed in fp32."""

    def __init__(self, hidden_size: int, eps: float, **options: object) -> None:
        super().__init__()
        self.eps, self.weight = eps, _norm_weight(hidden_size, options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _rms_norm(x, self.weight, self.eps)


class _Sharded(torch.nn.Module):
    """One rank's shard of a linear layer: some of its outputs ("column"), some of its inputs ("row"), or all of it."""

    fp8 = fp8_calibration = False

    def __init__(
        self,
        *,
        in_features: int,
        out_features: int,
        parallel_mode: str | None,
        tp_size: int,
        tp_group: "torch.distributed.ProcessGroup | None",
        sequence_parallel: bool,
        bias: bool,
        return_bias: bool,
        init_method: Callable[[torch.Tensor], Any],
        params_dtype: torch.dtype,
        **_: object,
    ) -> None:
        super().__init__()
        if return_bias:
            raise ConfigError("On a CPU, Megatron trains no model with biases in its MLP. Train this one on a GPU.")
        self.parallel_mode, self.tp_size, self.tp_group = parallel_mode, tp_size, tp_group
        self.sequence_parallel, self.use_bias = sequence_parallel and tp_size > 1, bias
        self.in_features = in_features // tp_size if parallel_mode == "row" else in_features
        self.out_features = out_features // tp_size if parallel_mode == "column" else out_features
        self.fp8_meta = {"fp8_checkpoint": False}
        self._initialise, self._dtype = init_method, params_dtype

    def _add_parameters(self, suffix: str, sharded: bool) -> None:
        """Register a weight and a bias, marked as sharded or not.

        The gradient norm counts a parameter that is not marked as sharded on one rank only.
        """
        marks = {"tensor_model_parallel": sharded, "partition_dim": int(self.parallel_mode == "row")}
        weight = torch.zeros(self.out_features, self.in_features, dtype=self._dtype)
        self._initialise(weight)
        bias = _parameter(weight.new_zeros(len(weight)), **marks) if self.use_bias else None
        self.register_parameter(f"weight{suffix}", _parameter(weight, **marks))
        self.register_parameter(f"bias{suffix}", bias)

    def get_extra_state(self) -> torch.Tensor:
        """Return an empty tensor in the place of FP8's scales, since checkpoints expect the entry."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None: ...

    def init_fp8_metadata(self, num_gemms: int) -> None: ...


class Linear(_Sharded):
    """A linear layer with tensor and sequence parallelism."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._add_parameters("", sharded=self.parallel_mode is not None)

    def forward(self, x: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        comm = resolve("megatron.core.tensor_parallel.mappings")
        before, after = comm.copy_to_tensor_model_parallel_region, comm.reduce_from_tensor_model_parallel_region
        if self.sequence_parallel:
            before, after = comm.gather_from_sequence_parallel_region, comm.reduce_scatter_to_sequence_parallel_region
        x = before(x, group=self.tp_group) if self.parallel_mode == "column" else x
        y = functional.linear(x, self.weight, self.bias)
        return after(y, group=self.tp_group) if self.parallel_mode == "row" else y


class LayerNormLinear(Linear):
    """An RMSNorm followed by a linear layer."""

    def __init__(self, *, eps: float, return_layernorm_output: bool, **options: Any) -> None:
        super().__init__(**options)
        self.eps, self.return_layernorm_output = eps, return_layernorm_output
        self.layer_norm_weight = _norm_weight(self.in_features, options)

    def forward(self, x: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        normed = _rms_norm(x, self.layer_norm_weight, self.eps)
        y = super().forward(normed)
        return (y, normed) if self.return_layernorm_output else y


class GroupedLinear(_Sharded):
    """A linear layer for each of this rank's experts. Megatron moves their tokens between ranks itself."""

    def __init__(self, *, num_gemms: int, **options: Any) -> None:
        super().__init__(**options)
        self.num_gemms = num_gemms
        for index in range(num_gemms):
            self._add_parameters(str(index), sharded=True)

    def forward(self, x: torch.Tensor, m_splits: list[int], is_first_microbatch: bool | None = None) -> torch.Tensor:
        parts = enumerate(x.split(m_splits))
        return torch.cat(
            [functional.linear(p, getattr(self, f"weight{i}"), getattr(self, f"bias{i}")) for i, p in parts]
        )


class DotProductAttention(torch.nn.Module):
    """Causal attention through torch's SDPA. Megatron pads on the right, so no other mask is needed."""

    def __init__(self, *, attention_dropout: float, softmax_scale: float | None, **options: object) -> None:
        super().__init__()
        if "cp_group" in options or "window_size" in options:
            raise ConfigError("On a CPU, Megatron has neither context parallelism nor sliding windows. Use a GPU.")
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **layout: Any
    ) -> torch.Tensor:
        if layout.get("qkv_format") != "thd":
            return self._attend(query, key, value, from_the_end=layout.get("attn_mask_type") == "causal_bottom_right")
        spans = itertools.pairwise(layout["cu_seqlens_q"].tolist())  # of the packed sequences
        return torch.cat([self._attend(*(t[a:b, None] for t in (query, key, value)))[:, 0] for a, b in spans])

    def _attend(self, *tensors: torch.Tensor, from_the_end: bool = False) -> torch.Tensor:
        """Attend over a query, key and value of (tokens, batch, heads, dim), and return (tokens, batch, hidden)."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in tensors)
        dropout = self.attention_dropout if self.training else 0
        mask = causal_lower_right(query.shape[2], key.shape[2]) if from_the_end else None
        attended = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=self.softmax_scale,
            enable_gqa=True,
        )
        return attended.permute(2, 0, 1, 3).flatten(2)


class FusedAdam(torch.optim.Optimizer):
    """Adam with its step count in the parameter groups.

    Megatron cannot resume torch's own Adam, which keeps the count in each parameter's state.
    """

    def __init__(self, params: "ParamsT", *, adam_w_mode: bool, **defaults: object) -> None:
        super().__init__(params, defaults)
        self._decoupled = adam_w_mode

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Take one step of torch's Adam on this optimizer's moments."""
        adam = torch.optim.Adam([{"params": []}], decoupled_weight_decay=self._decoupled)
        # Not through the constructor, which refuses the views that are the distributed optimizer's shards.
        adam.param_groups = [adam.defaults | group for group in self.param_groups]
        for group in self.param_groups:
            steps = group.get("step", 0)
            group["step"] = steps + 1
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                moments = self.state[parameter]
                moments.update({name: torch.zeros_like(parameter) for name in _MOMENTS if name not in moments})
                adam.state[parameter] = moments | {"step": torch.tensor(float(steps))}
        adam.step()
