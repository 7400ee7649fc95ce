"""Registers SmolVLM with ms-swift, under a model type and a template of its own."""

from typing import TYPE_CHECKING, Any

import torch
from swift.model import MODEL_MAPPING, Model, ModelGroup, ModelMeta, register_model
from swift.template import Template, TemplateMeta
from swift.utils import get_env_args

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.utils.upstream import resolve, wrap

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs

_NAME = "smolvlm"
_RELEASED = [f"HuggingFaceTB/SmolVLM{size}-Instruct" for size in ("-256M", "-500M", "")]
_END = "<end_of_utterance>"


class SmolVLMTemplate(Template):
    """A template that produces the same tokens and pixels as SmolVLM's own chat template and processor."""

    placeholder_tokens = ["<image>"]  # noqa: RUF012

    def init_env_args(self) -> None:
        super().init_env_args()
        images = self.processor.image_processor
        edge, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
        edge = get_env_args("image_longest_edge", str, str(edge))
        if not edge.isdigit() or int(edge) not in range(tile, 6 * tile + 1, tile):  # there are tokens for 6 x 6 tiles
            raise ConfigError(f"IMAGE_LONGEST_EDGE is {edge}. Set it to a multiple of {tile}, up to {6 * tile}.")
        self.image_longest_edge = int(edge)
        one_tile_counted()

    def replace_tag(self, media_type: str, index: int, inputs: "StdTemplateInputs") -> Any:
        if media_type != "image":
            raise ConfigError(f"The rows' {media_type}s would not reach SmolVLM, which takes only images.")
        inputs.mm_processor_kwargs["size"] = {"longest_edge": self.image_longest_edge}  # vLLM's processor reads it too
        return super().replace_tag(media_type, index, inputs)

    def _swift_encode(self, inputs: "StdTemplateInputs") -> Any:
        for message in inputs.messages:  # a space follows the colon, but not before an image
            if message["role"] == "user" and not message["content"].startswith("<image>"):
                message["content"] = " " + message["content"]
            elif message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = " " + message["content"].removeprefix(" ")
        return super()._swift_encode(inputs)

    def _encode(self, inputs: "StdTemplateInputs") -> dict[str, Any]:
        encoded = super()._encode(inputs)
        tags = [at for at, token in enumerate(encoded["input_ids"]) if token == self.config.image_token_id]
        if not inputs.images:  # ms-swift also encodes a row's text alone, for its log
            return encoded
        if len(tags) != len(inputs.images):
            raise ValueError(f"it has {len(inputs.images)} images and {len(tags)} <image> tags")
        size = inputs.mm_processor_kwargs["size"]
        made = self.processor.image_processor([inputs.images], size=size, return_row_col_info=True, return_tensors="pt")
        names = ("input_ids", "labels", "loss_scale")
        expanded = self._extend_tokens(
            *map(encoded.get, names), tags, lambda i: self._tokenize(self.processor.replace_image_token(made, i))
        )
        tiles = torch.as_tensor(made["rows"][0]) * torch.as_tensor(made["cols"][0]) + 1
        # As (tiles, 1, 3, height, width), so that rows with any number of tiles make a batch without padding.
        pixels = made["pixel_values"].transpose(0, 1)
        return encoded | dict(zip(names, expanded, strict=True)) | {"pixel_values": pixels, "tiles": tiles}


@patch("swift.template:register_template", "ms-swift 4.6", "it has a template for SmolVLM")
def smolvlm_template(target: str) -> bool:
    """SmolVLM gets Idefics3's template, which never expands its image tag, so the model sees no image."""
    if _NAME in MODEL_MAPPING:
        return False
    meta = TemplateMeta(
        _NAME,
        prefix=["<|im_start|>"],
        prompt=["User:{{QUERY}}" + _END + "\nAssistant:"],
        chat_sep=[_END + "\n"],
        suffix=[_END],
        system_prefix=["<|im_start|>System: {{SYSTEM}}" + _END + "\n"],
        template_cls=SmolVLMTemplate,
    )
    resolve(target)(meta)
    groups, loader = [ModelGroup([Model(name, name) for name in _RELEASED])], MODEL_MAPPING["idefics3"].loader
    # Without `architectures`, since ms-swift refuses to choose between two types that share one.
    register_model(ModelMeta(_NAME, groups, loader, _NAME, "idefics3", is_multimodal=True, ignore_patterns=["onnx/*"]))
    return True


@patch("transformers:Idefics3ImageProcessor", "transformers 5.12", "it counts that tile")
def one_tile_counted(target: str) -> None:
    """An image that fits one tile is counted as none, and vLLM's own processor then fails on it."""

    def count(original: Original, *args: object, **kwargs: object) -> tuple[int, int, int]:
        tiles, rows, columns = original(*args, **kwargs)
        return max(tiles, 1), rows, columns

    for backend in ("", "Pil"):
        wrap(f"{target}{backend}.get_number_of_image_patches")(count)
