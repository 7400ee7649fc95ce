"""The patches that only some families of models need."""

from swift_omni_grpo.patches.families.qwen2_audio import audio_tower_paths, expanded_audio_tag
from swift_omni_grpo.patches.families.smolvlm import smolvlm_template


def register_families() -> None:
    """Add to ms-swift's registries, which it reads before it knows the model."""
    smolvlm_template()
    expanded_audio_tag()
    audio_tower_paths()
