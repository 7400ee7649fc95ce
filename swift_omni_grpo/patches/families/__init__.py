"""The patches that only some families of models need."""

from swift_omni_grpo.patches.families.gemma3 import image_token_types
from swift_omni_grpo.patches.families.qwen2_audio import audio_tower_paths, expanded_audio_tag
from swift_omni_grpo.patches.families.smolvlm import smolvlm_template


def register_families() -> None:
    """Apply the patches of ms-swift's registries and templates, which it may use before it parses any arguments."""
    smolvlm_template()
    expanded_audio_tag()
    audio_tower_paths()
    image_token_types()
