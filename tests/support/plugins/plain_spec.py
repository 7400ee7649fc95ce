"""A user's spec for Gemma 3 that says nothing of its bidirectional attention, nor of vLLM's `num_patches`."""

from swift_omni_grpo import ModelSpec, register_spec


@register_spec
class Plain(ModelSpec):
    model_types = ("gemma3_vision",)
