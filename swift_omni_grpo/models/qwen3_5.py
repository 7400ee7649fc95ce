from swift_omni_grpo.models.spec import ModelSpec


class Qwen3_5(ModelSpec):
    title, model_types = "Qwen3.5", ("qwen3_5", "qwen3_5_moe")
    media_roles = ("image", "video", "vision_start", "vision_end")
