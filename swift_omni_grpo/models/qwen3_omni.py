"""The spec of Qwen3-Omni."""

import math

from swift_omni_grpo.models.omni import OmniSpec


class Qwen3Omni(OmniSpec):
    title, model_types, stem = "Qwen3-Omni", ("qwen3_omni_moe",), "Qwen3OmniMoe"
    old_model_types = ("qwen3_omni",)
    without_thinking = "-Instruct"
    vllm_module, first_vllm = "qwen3_omni_moe_thinker", "0.11.1"
    patches = OmniSpec.patches | {"short-audio", "short-audio-in-vllm", "later-audio"}
    vllm_takes_adapters = False  # in 0.23; the doctor asks the installed one

    def audio_tokens(self, frames: int) -> int:
        """Return the token count after three stride-2 convolutions, which run separately on each 100 frames (1 s)."""
        return frames // 100 * 13 + math.ceil(frames % 100 / 8)

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        """Return the towers that vLLM splits by their heads.

        vLLM 0.23 always splits the audio tower. Later versions keep it whole when its heads do not divide.
        """
        return ("vision",) if "disable_tp" in vllm_source else ("vision", "audio")
