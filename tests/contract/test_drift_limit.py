"""The drift alarm's default limit follows from the model."""

import functools
from types import SimpleNamespace

import pytest
import torch

from swift_omni_grpo.settings import Settings
from tests.support.thinkers import QWEN3, build_thinker


@pytest.mark.parametrize(
    ("dropout", "server_dtype", "alarms"),
    [(0.0, "torch.float32", True), (0.05, "torch.float32", False), (0.0, "torch.bfloat16", False)],
)
def test_a_small_gap_is_a_fault_only_where_both_sides_are_exact(dropout, server_dtype, alarms):
    from accelerate import PartialState
    from peft import LoraConfig, inject_adapter_in_model
    from swift.infer_engine import RequestConfig

    from swift_omni_grpo import OmniGRPOTrainer
    from swift_omni_grpo.backends.base import BaseBackend
    from swift_omni_grpo.guards.drift import Gaps
    from swift_omni_grpo.guards.parity import Parity

    PartialState(cpu=True)
    model = SimpleNamespace(
        thinker=inject_adapter_in_model(
            LoraConfig(target_modules=["o_proj"], lora_dropout=dropout), build_thinker(QWEN3)
        ),
        model_meta=SimpleNamespace(model_type=QWEN3),
        model_info=SimpleNamespace(torch_dtype=torch.float32),
    )
    args = SimpleNamespace(bf16=False, fp16=False, neftune_noise_alpha=None, async_generate=False, use_vllm=True)
    client = SimpleNamespace(servers=[SimpleNamespace(description={"dtype": server_dtype})])
    backend = SimpleNamespace(settings=Settings(), args=args, gather=list)
    backend.served_in_fp32 = functools.partial(BaseBackend.served_in_fp32, backend)
    noise = OmniGRPOTrainer._noise(SimpleNamespace(model=model, args=args, vllm_client=client, backend=backend))
    alarm = Parity(backend, RequestConfig(), 1, noise, whole_logits=True)._alarm
    assert bool(alarm.observe(Gaps(1, 0.01))) == alarms
    assert "drifted" in alarm.observe(Gaps(1, 0.5))
    assert bool(alarm.floor) == (server_dtype == "torch.bfloat16")
