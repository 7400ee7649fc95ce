from swift_omni_grpo.models.qwen_vl import QwenVL


class Qwen3_5(QwenVL):
    title, model_types = "Qwen3.5", ("qwen3_5", "qwen3_5_moe")
