"""The doctor on the flags that say how a model is loaded, and the rows behind its memory estimate."""

import shutil
from importlib.util import find_spec

import pytest
from safetensors.torch import load_file, save_file

from tests.support import media
from tests.support.doctor import diagnose, summary, write_recipe
from tests.support.runs import COLOCATE

FAMILY = "qwen2_5_omni"
QLORA = {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4}


@pytest.fixture
def check(miniature, tmp_path):
    def run(lengths=(10, 10), family=FAMILY, model=None, **changes):
        rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("x" * length) for length in lengths])
        return diagnose(write_recipe(tmp_path, model or miniature(family), family, rows, **changes))

    return run


@pytest.mark.parametrize(
    "flags",
    [
        QLORA,
        QLORA | {"family": "qwen3_omni_moe"},
        QLORA | {"quant_bits": 8},
        QLORA | {"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_quant_storage": "bfloat16"},
        {"tuner_type": "lora", "quant_method": "fp8"},
        {"rope_scaling": "yarn", "max_model_len": 65536},
        {"device_map": "cpu", "max_memory": '{"cpu": "4GB"}', "attn_impl": "sdpa", "new_special_tokens": ["<x>"]},
    ],
    ids=str,
)
def test_a_way_to_load_the_model_is_no_fault(check, flags):
    found = check(**flags)
    assert found.findings == [] and "GB of host memory" in found.memory, found


@pytest.mark.parametrize(("method", "module"), [("hqq", "hqq"), ("quanto", "optimum")])
def test_a_quantizer_that_is_not_installed_is_named(check, method, module):
    if find_spec(module):
        pytest.skip(f"{module} is installed")
    assert "error missing-package" in summary(check(**QLORA | {"quant_method": method}))


def test_what_ms_swift_refuses_of_a_quantization_is_told(check):
    assert "bnb not support quant_bits: 3" in check(**QLORA | {"quant_bits": 3}).render()


def test_weights_that_are_quantized_on_loading_are_checked(check, miniature, tmp_path):
    model = shutil.copytree(miniature(FAMILY), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    del weights["thinker.model.norm.weight"]
    save_file(weights, model / "model.safetensors")
    assert summary(check(model=model, **QLORA)) == ["error checkpoint"]


def test_the_estimate_is_for_the_rows_and_not_for_max_length(check):
    wide = {"per_device_train_batch_size": 2048, "lengths": [10] * 511 + [21]}
    loose, tight = (check(max_length=limit, **wide).memory for limit in (2048, 64))
    assert loose == tight and "prompts of 40 tokens (the longest of 512 rows)" in loose
    assert "prompts of 2,048 tokens (the recipe's limit" in check(max_length=2048, streaming=True).memory


def test_a_row_that_a_run_replaces_is_not_estimated_for(check):
    for limit in ({"max_length": 64, "truncation_strategy": "delete"}, COLOCATE | {"vllm_max_model_len": 64}):
        assert "prompts of 40 tokens" in check([21, 500], **limit).memory
    assert "prompts of 519 tokens" in check([21, 500], max_length=64, truncation_strategy="left").memory
