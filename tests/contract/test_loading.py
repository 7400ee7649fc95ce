"""Load reports for fused experts, with a loader that is made to skip one."""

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
    ModelUpdate(model, config, torch.device("cpu"), full=full, load_reports=True).load(
        [("mlp.experts.down_proj", EXPERTS)]
    )
    return model.weight


@pytest.mark.parametrize("full", [True, False])
def test_every_expert_arrives(full):
    assert torch.equal(load(full=full), EXPERTS)


@pytest.mark.parametrize(("full", "skips"), [(True, 1), (True, 2), (False, 0), (False, 3)])
def test_a_skipped_expert_is_named(full, skips):
    with pytest.raises(SyncError, match=rf"vLLM skipped mlp\.experts\.{skips}\.down_proj\.weight:"):
        load(full=full, skips=skips)


@pytest.mark.parametrize(
    ("afterwards", "is_stale"),
    [
        (lambda weight: weight.zero_(), True),
        (lambda weight: weight.copy_(torch.ones(4, 2, 2)), True),
        (lambda weight: weight.copy_(-weight.exp()), False),
        (lambda weight: weight.mul_(2), False),
        (lambda weight: weight[3:].fill_(0), False),
    ],
    ids=["cleared", "put back", "transformed", "scaled", "padded"],
)
def test_a_weight_that_does_not_stay_is_named(afterwards, is_stale):
    model, config = OneByOne(None), SimpleNamespace()

    def load_weights(weights):
        model.weight.data[:3].copy_(next(weights)[1][:3])
        afterwards(model.weight.data)

    model.load_weights = load_weights
    update = ModelUpdate(model, config, torch.device("cpu"), full=False, load_reports=True)
    update.load([("weight", EXPERTS)])
    assert update._not_as_loaded() == ["weight"] * is_stale
    if is_stale:
        with pytest.raises(SyncError, match="no longer holds what it loaded into weight"):
            update.finish()


def test_a_quantised_engine_is_refused_before_anything_is_sent(tmp_path):
    target = SimpleNamespace(quantizations=[None, "fp8"])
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
        SimpleNamespace(quantization=quantization, model_info=SimpleNamespace(quant_method=None)), Settings()
    )
    assert options.get("moe_backend") == backend and hasattr(EngineArgs, "moe_backend")
