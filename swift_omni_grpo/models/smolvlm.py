"""The spec of SmolVLM, which cuts an image into tiles and adds one tile of the whole image.

Its template is in patches/families/.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import ModelSpec

if TYPE_CHECKING:
    from swift.template import Template


class SmolVLM(ModelSpec):
    title, model_types, mistaken_for = "SmolVLM", ("smolvlm",), "idefics3"
    media_roles = ("image",)
    media_variables = ("IMAGE_LONGEST_EDGE",)
    fits_vllm = syncs_every_parameter = True

    def vllm_fields(self, template: "Template", encoded: Mapping[str, Any]) -> dict[str, Any]:
        if not (fields := super().vllm_fields(template, encoded)):
            return {}
        tiles = fields["pixel_values"][:, 0]
        unpadded = tiles.new_ones(tiles[:, 0].shape).bool()
        return {"pixel_values": tiles, "pixel_attention_mask": unpadded, "num_patches": encoded["tiles"]}

    def placeholder_runs(self, fields: dict[str, Any]) -> dict[str, list[int]]:
        return {"image": fields["num_patches"].tolist()}
