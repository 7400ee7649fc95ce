"""Receipts for fused experts, with a loader that is made to skip one."""

from types import SimpleNamespace

import pytest
import torch

from swift_omni_grpo.errors import SyncError
from swift_omni_grpo.weight_sync.loading import ModelUpdate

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
