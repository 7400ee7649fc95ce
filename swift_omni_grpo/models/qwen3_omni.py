import math

from swift_omni_grpo.models.omni import OmniSpec


class Qwen3Omni(OmniSpec):
    title, model_types, stem = "Qwen3-Omni", ("qwen3_omni_moe",), "Qwen3OmniMoe"
    old_model_types = ("qwen3_omni",)
    without_thinking = "-Instruct"
    vllm_module, first_vllm = "qwen3_omni_moe_thinker", "0.11.1"
    patches = OmniSpec.patches | {"short-audio", "short-audio-in-vllm"}
    vllm_takes_adapters = False  # in 0.23; the doctor asks the installed one

    def audio_tokens(self, frames: int) -> int:
        """Three stride-2 convolutions run on each second (100 frames) apart."""
        return frames // 100 * 13 + math.ceil(frames % 100 / 8)

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        """vLLM 0.23 splits the audio tower whatever its heads; later ones keep it whole when they do not divide."""
        return ("vision",) if "disable_tp" in vllm_source else ("vision", "audio")
