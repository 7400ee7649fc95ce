"""A spec of your own, for --external_plugins. It says only what the default cannot read from the model."""

import torch

from swift_omni_grpo import ModelSpec, register_spec


@register_spec
class MyGemma(ModelSpec):
    model_types = ("gemma3_vision",)  # ms-swift's model_type
    bidirectional = ("image",)  # an image's tokens attend to each other

    def vllm_fields(self, template, encoded):
        """vLLM's model also wants the number of patches of each image."""
        fields = super().vllm_fields(template, encoded)
        return fields and fields | {"num_patches": torch.ones(len(fields["pixel_values"]), dtype=torch.long)}
