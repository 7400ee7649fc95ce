"""Out-of-place merging against peft's own, for each kind of adapter."""

import contextlib
from copy import deepcopy

import pytest
import torch

ADAPTERS = {
    "lora": {"target_modules": ["q_proj", "o_proj"]},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "experts": {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("limit", [1, 1 << 30])
def test_the_merged_weights_are_the_fp32_sum_rounded_once_and_the_model_is_untouched(kind, limit):
    import peft
    import transformers

    from swift_omni_grpo.weight_sync.merging import merged_parts

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=50, num_key_value_heads=2, num_experts=4, **shape)
    base = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **ADAPTERS[kind]))
    before = {name: (p.data_ptr(), p.detach().clone()) for name, p in model.named_parameters()}
    reference = deepcopy(model).float()
    reference.merge_adapter()
    expected, parameters = dict(reference.named_parameters()), dict(model.named_parameters())

    sent, most_copies = {}, 0
    for part in merged_parts(model, list(parameters), limit):
        sent |= {name: parameters[name].detach().clone() for name in part}
        copies = [name for name, p in parameters.items() if p.data_ptr() != before[name][0] and "lora_" not in name]
        most_copies = max(most_copies, len(copies))
    assert sent.keys() == parameters.keys()
    assert all(tensor.equal(expected[name].to(tensor.dtype)) for name, tensor in sent.items())
    assert any(not tensor.equal(before[name][1]) for name, tensor in sent.items())
    assert limit > 1 or most_copies <= 2, "one layer at a time"
    assert all(p.data_ptr() == before[name][0] and p.equal(before[name][1]) for name, p in parameters.items())
    assert not any(getattr(module, "merged", False) for module in model.modules())


def test_a_bf16_adapter_keeps_the_hooks_by_which_ddp_collects_its_gradient():
    import peft

    from swift_omni_grpo.weight_sync.merging import merged

    config = peft.LoraConfig(target_modules=["0"])
    model = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(4, 4))).bfloat16()
    trained, calls = model[0].lora_B["default"].weight, []
    accumulator = trained.expand_as(trained).grad_fn.next_functions[0][0]
    accumulator.register_hook(lambda *_: calls.append(1))
    with merged(model[0]):
        pass
    model(torch.ones(4).bfloat16()).sum().backward()
    assert calls == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.01, 10])
def test_a_sync_keeps_an_update_that_is_smaller_than_a_weights_last_bit(size, dtype):
    import peft

    from swift_omni_grpo.weight_sync.merging import Rounding, merged

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(1024, 1024).to(dtype))
    (layer,), rounding = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), layers), Rounding()
    base = layer.weight.float()
    with merged(layer, rounding):
        assert rounding.take_share() is None and layer.weight.float().equal(base), "a new adapter has no update"
    layer.lora_B["default"].weight.data.normal_(std=size * torch.finfo(dtype).eps)
    update, state = layer.float().get_delta_weight("default"), torch.get_rng_state()
    layer.base_layer.to(dtype)
    kept = {}
    for name, how in {"nearest": None, "stochastic": rounding}.items():
        with merged(layer, how):
            kept[name] = (((layer.weight.float() - base) * update).sum() / update.square().sum()).item()
    assert kept["stochastic"] == pytest.approx(1, abs=0.03) and abs(rounding.take_share()) < 0.3
    assert (kept["nearest"] < 0.3) == (size < 1) and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("kept", [True, False])
def test_a_4bit_base_gets_its_own_weights_back(kept):
    import bitsandbytes
    import peft

    from swift_omni_grpo.weight_sync.merging import keeping_4bit_weights

    torch.manual_seed(0)
    model, inputs = (
        torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4")).to("cpu"),
        torch.ones(2, 64),
    )
    model.is_loaded_in_4bit = True
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], init_lora_weights=False), model)
    before = model(inputs)
    with keeping_4bit_weights(model) if kept else contextlib.nullcontext():
        model[0].merge()
        model[0].unmerge()
    assert model(inputs).equal(before) == kept
