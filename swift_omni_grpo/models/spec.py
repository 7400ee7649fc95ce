"""Defines `ModelSpec`, which holds what the plugin knows about a model. A family's subclass overrides what differs."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from swift.template import Template
    from transformers import PreTrainedModel, ProcessorMixin

# How the names of a processor's outputs begin, for each kind of media that the default reads.
_FIELDS = {"image": ("pixel_", "image_"), "audio": ("input_features", "input_values", "feature_", "audio_")}
_FOR_TEXT = ("image_token_types",)


class ModelSpec:
    """Describes a family of models. The defaults follow what transformers' multimodal models have in common."""

    title = "this model"
    model_types: tuple[str, ...] = ()  # ms-swift's
    old_model_types: tuple[str, ...] = ()  # ms-swift 3's, where they differ
    mistaken_for = ""  # the model type that ms-swift gives a copy of it under another name
    patches: frozenset[str] = frozenset()  # those that only some families need

    # The config has a ROLE_token_id for each, and none may be sampled. If empty, they are read from the config.
    media_roles: tuple[str, ...] = ()
    media_variables: tuple[str, ...] = ()  # media settings, which its template holds under their lower-case names
    bidirectional: tuple[str, ...] = ()  # the roles whose neighbouring placeholders attend to each other
    fits_vllm = False  # tests show that `vllm_fields` are what vLLM takes. Otherwise each engine compares them
    packs_media = False  # its towers take all clips as one sequence of patches or frames; see compute/towers.py
    has_delta_rule = False  # its layers without `self_attn` have a `linear_attn` whose state can be shared
    vision_utils = ""  # the package with which ms-swift samples and sizes its frames
    video_patch_size: int | None = None  # by which ms-swift sizes frames, where it does not ask the processor
    without_thinking = ""  # in the name of a checkpoint that was never taught to write <think>

    stem = ""  # how its class names begin
    vllm_module = ""
    first_vllm = ""  # the first vLLM with a native class
    vllm_takes_adapters = True
    unserved: frozenset[str] = frozenset()  # modules that vLLM does not hold
    syncs_every_parameter = False  # a full sync writes all that vLLM holds
    fused_experts = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")

    @property
    def kinds(self) -> tuple[str, ...]:
        """Return the kinds of media that the media engine decodes for it, and the optimizations handle."""
        known = (*_FIELDS, "video") if self.vision_utils else _FIELDS
        return tuple(kind for kind in known if kind in self.media_roles)

    @property
    def reads_media(self) -> bool:
        return bool(self.kinds)

    @property
    def has_audio(self) -> bool:
        return "audio" in self.media_roles

    def core(self, model: "PreTrainedModel") -> Any:
        """Return the part that is trained and served."""
        return model

    def language_model(self, model: "PreTrainedModel") -> Any:
        """Return the text decoder, without its head."""
        return self.core(model).get_decoder()

    def head(self, model: "PreTrainedModel") -> Any:
        """Return the layer that turns hidden states into logits."""
        return self.core(model).get_output_embeddings()

    def body(self, model: "PreTrainedModel") -> Any:
        """Return the module that holds the language model and the towers."""
        core, decoder = self.core(model), self.language_model(model)
        return next((module for module in core.modules() if decoder in module.children()), core)

    def towers(self, model: "PreTrainedModel") -> tuple[Any, ...]:
        """Return the modules that turn media into embeddings, by default all of the language model's siblings."""
        from torch import nn

        body, text = self.body(model), (self.language_model(model), self.head(model))
        beside = [child for child in body.children() if child not in text]
        return (nn.ModuleList([*beside, nn.ParameterList(body.parameters(recurse=False))]),)

    def media_token_ids(self, processor: "ProcessorMixin") -> dict[str, int]:
        """Return the token id of each of the `media_roles`."""
        return {role: getattr(processor.model_info.config, f"{role}_token_id") for role in self.media_roles}

    def media_fields(self, encoded: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """Return the tensors that hold one kind of media, from an encoded row or a batch."""
        names = (name for name in encoded if name.startswith(_FIELDS[kind]) and "video" not in name)
        return {name: encoded[name] for name in names if name not in _FOR_TEXT and hasattr(encoded[name], "shape")}

    def features(self, body: "torch.nn.Module", kind: str, fields: dict[str, Any]) -> Any:
        """Return the embeddings of a batch's `media_fields` as (placeholders, hidden size), in the prompts' order."""
        import torch

        parts = getattr(body, f"get_{kind}_features")(**fields, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])

    def vllm_fields(self, template: "Template", encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Return an encoded row's media, under the names and in the shapes that vLLM's model takes."""
        fields = {name: value for kind in self.kinds for name, value in self.media_fields(encoded, kind).items()}
        dtype = template.model_info.torch_dtype
        return {name: value.to(dtype) if value.is_floating_point() else value for name, value in fields.items()}

    def vllm_layout(self, template: "Template", fields: dict[str, Any]) -> dict[str, Any]:
        """Return how vLLM splits each of those fields among a row's images, audios and videos."""
        return dict(template.vllm_processor._get_mm_fields_config(fields, {}))

    def placeholder_runs(self, fields: dict[str, Any]) -> dict[str, list[int]]:
        """Return each item's number of runs of placeholders, for the kinds in which an item has more than one."""
        return {}

    def checkpoint_name(self, vllm_name: str) -> str:
        """Return the checkpoint's name for a parameter that vLLM has renamed."""
        return vllm_name

    def audio_tokens(self, frames: int) -> int:
        """Return the number of tokens for so many mel frames, where the spec `packs_media`."""
        return 0

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        """Return the towers that vLLM's tensor parallelism splits by their heads, given the text of its model file."""
        return ()

    def expert_weights(self, fused_name: str, index: int, expert: "torch.Tensor") -> Iterator[tuple[str, Any]]:
        """Yield one expert's slice of a fused tensor, under the names that it has alone."""
        prefix, _, kind = fused_name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{prefix}.{index}.{part}.weight", weight


def read_config(folder: str | None) -> dict[str, Any]:
    """Return the config.json in a model's folder, or an empty dict if there is none."""
    path = Path(folder or "", "config.json")
    return json.loads(path.read_bytes()) if folder and path.is_file() else {}


def config_parts(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return a config.json's sections for the language model and the towers, as `text`, `vision` and `audio`."""
    inner = config.get("thinker_config") or config
    towers = {part: inner.get(f"{part}_config") or {} for part in ("vision", "audio")}
    return {"text": inner.get("text_config") or inner} | towers


def class_name(config: Mapping[str, Any]) -> str:
    """Return transformers' class name for the model in a config.json.

    The released Qwen2.5-Omni configs name a class that has another name in transformers.
    """
    return (config.get("architectures") or [""])[0].replace("OmniModel", "OmniForConditionalGeneration")
