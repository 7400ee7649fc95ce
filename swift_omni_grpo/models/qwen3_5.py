"""The spec of Qwen3.5, which is Qwen3-VL's with gated delta-rule layers."""

from swift_omni_grpo.models.qwen_vl import Qwen3VL


class Qwen3_5(Qwen3VL):
    title, model_types = "Qwen3.5", ("qwen3_5", "qwen3_5_moe")
    has_delta_rule = True
