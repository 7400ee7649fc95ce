"""The spec of Gemma 3, in which the tokens of an image attend to each other in both directions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import ModelSpec

if TYPE_CHECKING:
    from swift.template import Template


class Gemma3(ModelSpec):
    title, model_types = "Gemma 3", ("gemma3_vision",)
    media_roles = ("image", "boi", "eoi")
    bidirectional = ("image",)
    fits_vllm = True

    def vllm_fields(self, template: "Template", encoded: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        if fields := super().vllm_fields(template, encoded):  # ms-swift makes no crops, so an image is one patch
            fields["num_patches"] = torch.ones(len(fields["pixel_values"]), dtype=torch.long)
        return fields
