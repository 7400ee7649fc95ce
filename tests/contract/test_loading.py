"""Receipts for fused experts, with a loader that is made to skip one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from swift_omni_grpo.errors import ConfigError, SyncError
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.weight_sync.loading import ModelUpdate
from swift_omni_grpo.weight_sync.sender import WeightSync
from tests.support.backend import OneRank

EXPERTS = torch.arange(1.0, 17).view(4, 2, 2)


class OneByOne(torch.nn.Module):
    """Knows experts only singly, as vLLM 0.23 does."""

    def __init__(self, skips):
        super().__init__()
        self.weight, self.skips = torch.nn.Parameter(torch.zeros_like(EXPERTS)), skips

    def load_weights(self, weights):
        for name, tensor in weights:
            if (index := name.split(".")[2]).isdecimal() and int(index) != self.skips:
                self.weight.data[int(index)].copy_(tensor)


def load(*, full, skips=None):
    model, config = OneByOne(skips), SimpleNamespace(parallel_config=SimpleNamespace(enable_expert_parallel=False))
    config.model_config = SimpleNamespace(hf_config=SimpleNamespace(model_type="qwen3_omni_moe"))
    ModelUpdate(model, config, torch.device("cpu"), full=full, receipts=True).load([("mlp.experts.down_proj", EXPERTS)])
    return model.weight


@pytest.mark.parametrize("full", [True, False])
def test_every_expert_arrives(full):
    assert torch.equal(load(full=full), EXPERTS)


@pytest.mark.parametrize(("full", "skips"), [(True, 1), (True, 2), (False, 0), (False, 3)])
def test_a_skipped_expert_is_named(full, skips):
    with pytest.raises(SyncError, match=rf"vLLM skipped mlp\.experts\.{skips}\.down_proj\.weight:"):
        load(full=full, skips=skips)


def test_a_quantised_engine_is_refused_before_anything_is_sent(tmp_path):
    target = SimpleNamespace(quantizations=[None, "fp8"], exclusive=contextlib.nullcontext())
    template, args = SimpleNamespace(model_info=SimpleNamespace(quant_method=None)), SimpleNamespace(sleep_level=0)
    backend = OneRank(tmp_path, Settings(), template=template, args=args, export_weights=lambda send, _: send([], None))
    with pytest.raises(ConfigError, match=r"vLLM is quantised \(fp8\) and the trainer is not"):
        WeightSync(backend, target).push()


@pytest.mark.parametrize(
    ("cuda", "quantization", "backend"), [(True, None, "triton"), (True, "fp8", None), (False, None, None)]
)
def test_on_a_gpu_experts_get_kernels_that_keep_their_layout(cuda, quantization, backend, monkeypatch):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    from swift_omni_grpo.server.vllm_setup import _for_trained_experts

    monkeypatch.setattr(current_platform, "is_cuda", lambda: cuda)
    options = _for_trained_experts(
        SimpleNamespace(quantization=quantization, model_info=SimpleNamespace(quant_method=None))
    )
    assert options.get("moe_backend") == backend and hasattr(EngineArgs, "moe_backend")
