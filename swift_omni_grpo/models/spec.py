"""What the plugin knows about a model. A family's subclass says what differs from these defaults."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


class ModelSpec:
    """As it stands, that of a model without a spec: it gets the guards and the sync, and ms-swift's own encoding."""

    title = "this model"
    model_types: tuple[str, ...] = ()  # ms-swift's
    old_model_types: tuple[str, ...] = ()  # ms-swift 3's, where they differ
    patches: frozenset[str] = frozenset()  # those that only some families need

    media_roles: tuple[str, ...] = ()  # the processor has a ROLE_token for each. None of them may be sampled
    reads_media = False  # the media engine decodes its rows, and vLLM gets the trainer's encoding
    shares_compute = False  # tests prove tower reuse and the shared prefix on its media
    has_delta_rule = False  # its layers without `self_attn` have a `linear_attn` whose state can be shared
    vision_utils = ""  # the package with which ms-swift samples and sizes its frames
    marks_each_frame = False  # a video is a run of placeholders for each frame, between timestamps
    video_patch_size: int | None = None  # by which ms-swift sizes frames, where it does not ask the processor
    without_thinking = ""  # in the name of a checkpoint that was never taught to write <think>
    cuts_long_sound = False  # at the feature extractor's window

    stem = ""  # how its class names begin
    vllm_module = ""
    vllm_fields = ""  # what makes the layout of vLLM's media fields
    first_vllm = ""  # the first vLLM with a native class
    vllm_takes_adapters = True
    unserved: frozenset[str] = frozenset()  # modules that vLLM does not hold
    syncs_every_parameter = False  # a full sync writes all that vLLM holds
    fused_experts = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")

    @property
    def hears(self) -> bool:
        return "audio" in self.media_roles

    def core(self, model: Any) -> Any:
        """The part that is trained and served."""
        return model

    def language_model(self, model: Any) -> Any:
        return self.core(model).get_decoder()

    def head(self, model: Any) -> Any:
        return self.core(model).get_output_embeddings()

    def towers(self, model: Any) -> tuple[Any, Any]:
        """Vision, then audio or None."""
        return self.core(model).visual, getattr(self.core(model), "audio_tower", None)

    def checkpoint_name(self, vllm_name: str) -> str:
        """Of a parameter, where ms-swift does not know how vLLM renames it."""
        return vllm_name

    def media_token_ids(self, processor: Any) -> dict[str, int]:
        spellings = {role: getattr(processor, f"{role}_token") for role in self.media_roles}
        return {role: processor.tokenizer.convert_tokens_to_ids(token) for role, token in spellings.items()}

    def sound_tokens(self, frames: int) -> int:
        """Of so many mel frames. A model without an audio tower makes none."""
        return 0

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        """Those that vLLM's tensor parallelism splits by their heads, given the text of its model file."""
        return ()

    def expert_weights(self, fused_name: str, index: int, expert: Any) -> Iterator[tuple[str, Any]]:
        """One expert's slice of a fused tensor, under the names that it has alone."""
        prefix, _, kind = fused_name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{prefix}.{index}.{part}.weight", weight


def config_parts(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The language model's and the towers' sections of any config.json."""
    inner = config.get("thinker_config") or config
    towers = {part: inner.get(f"{part}_config") or {} for part in ("vision", "audio")}
    return {"text": inner.get("text_config") or inner} | towers


def class_name(config: Mapping[str, Any]) -> str:
    """The released Qwen2.5-Omni configs name a class that transformers calls otherwise."""
    return (config.get("architectures") or [""])[0].replace("OmniModel", "OmniForConditionalGeneration")
