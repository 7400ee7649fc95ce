"""Loads a miniature under ZeRO-3, and asserts that it is whole. DeepSpeed leaves a process group behind."""

import sys

import transformers
from transformers.integrations import HfDeepSpeedConfig

import tests.support.zero_probe  # noqa: F401 (its variables)
from swift_omni_grpo.patches.cpu import cpu_deepspeed
from swift_omni_grpo.patches.sharding import experts_by_layer
from swift_omni_grpo.utils.upstream import resolve, wrap

Model, fused = transformers.Qwen3OmniMoeForConditionalGeneration, []


@wrap("transformers.integrations.deepspeed:_apply_weight_conversions_to_state_dict")
def _(original, *args):
    converted = original(*args)
    fused.append(sum(".experts." in name for name in converted))
    return converted


plain = Model.from_pretrained(sys.argv[1]).state_dict()
cpu_deepspeed()
experts_by_layer()
config = HfDeepSpeedConfig({"train_batch_size": 1, "zero_optimization": {"stage": 3}})
model, report = Model.from_pretrained(sys.argv[1], output_loading_info=True)
assert fused == [0, 2, 2] and not report["missing_keys"], (fused, report)
for name, parameter in model.named_parameters():
    with resolve("deepspeed:zero.GatheredParameters")([parameter]):
        assert parameter.equal(plain[name]), name
