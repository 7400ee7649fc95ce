"""Defines `RunConfig`, which holds what the doctor's checks know about a run."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import transformers
from swift.model.model_meta import get_matched_model_meta

from swift_omni_grpo.models import ModelSpec, spec_named, spec_of
from swift_omni_grpo.models.spec import class_name, read_config
from swift_omni_grpo.settings import Settings

if TYPE_CHECKING:
    from swift.arguments import RLHFArguments, RolloutArguments
    from swift.megatron.arguments import MegatronRLHFArguments

TrainerArguments: TypeAlias = "RLHFArguments | MegatronRLHFArguments"
Arguments: TypeAlias = "TrainerArguments | RolloutArguments"


@dataclass(frozen=True)
class RunConfig:
    """The arguments and settings of a trainer or a server, and what follows from them without loading weights."""

    args: Arguments
    settings: Settings

    @property
    def trains(self) -> bool:
        return hasattr(self.args, "rlhf_type")

    @property
    def on_cpu(self) -> bool:
        """Return whether the recipe or its variables ask to run on the CPU."""
        asked = (os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"), os.environ.get("DS_ACCELERATOR") == "cpu")
        return getattr(self.args, "use_cpu", False) or any(asked)

    @property
    def is_multimodal(self) -> bool:
        return getattr(self.args.model_meta, "is_multimodal", False)

    @property
    def is_opaque(self) -> bool:
        """Return whether the model is multimodal, and outside transformers' common interface."""
        return self.is_multimodal and not self.spec.reads_media

    @cached_property
    def spec(self) -> ModelSpec:
        """Return the model's spec, from its name alone if the hub could not be reached."""
        if self.args.model_meta:
            return spec_of(self.args)
        meta = get_matched_model_meta(self.args.model or "")
        return spec_named(self.args.model_type or getattr(meta, "model_type", ""))

    @cached_property
    def model_config(self) -> dict[str, Any]:
        return read_config(self.args.model_dir)

    @cached_property
    def meta_model(self) -> Any:
        """Return the model on the meta device, without weights, or None if transformers has no class for it."""
        architecture = class_name(self.model_config)
        if not hasattr(transformers, architecture):
            return None
        config = transformers.AutoConfig.from_pretrained(self.args.model_dir)
        config.enable_audio_output = False  # the talker is neither trained nor served
        with torch.device("meta"):
            return getattr(transformers, architecture)._from_config(config, attn_implementation="eager")
