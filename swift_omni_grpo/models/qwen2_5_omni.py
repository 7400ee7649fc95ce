"""The spec of Qwen2.5-Omni."""

import math

from swift_omni_grpo.models.omni import OmniSpec


class Qwen2_5Omni(OmniSpec):
    title, model_types, stem = "Qwen2.5-Omni", ("qwen2_5_omni",), "Qwen2_5Omni"
    vllm_module, first_vllm = "qwen2_5_omni_thinker", "0.8.5"
    patches = OmniSpec.patches | {"audio-tower-on-every-rank"}
    video_patch_size = 14

    def audio_tokens(self, frames: int) -> int:
        return math.ceil(frames / 2) // 2
