"""The registry of model specs, with one file for each family.

Other code asks a spec what a model has, never which model it is.
"""

import copy
import functools
import inspect
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.models.gemma3 import Gemma3
from swift_omni_grpo.models.qwen2_5_omni import Qwen2_5Omni
from swift_omni_grpo.models.qwen2_audio import Qwen2Audio
from swift_omni_grpo.models.qwen3_5 import Qwen3_5
from swift_omni_grpo.models.qwen3_omni import Qwen3Omni
from swift_omni_grpo.models.qwen_vl import Qwen2_5VL, Qwen3VL
from swift_omni_grpo.models.smolvlm import SmolVLM
from swift_omni_grpo.models.spec import ModelSpec, class_name

SPECS: list[ModelSpec] = [
    Qwen2_5Omni(), Qwen3Omni(), Qwen2_5VL(), Qwen3VL(), Qwen3_5(), Qwen2Audio(), SmolVLM(), Gemma3(),
]  # fmt: skip
_DEFAULT = ModelSpec()
_MARKERS = ("video", "boi", "eoi", "boa", "eoa", "vision_start", "vision_end", "image_start", "image_end")


def register_spec(cls: type[ModelSpec]) -> type[ModelSpec]:
    """Use this subclass of ModelSpec for its `model_types`, in the place of the default or of a built-in spec."""
    if not (isinstance(cls.model_types, tuple | list) and cls.model_types):
        raise ConfigError(f"{cls.__name__} needs ms-swift's names for its models, as in model_types = ('internvl',).")
    SPECS.insert(0, cls())
    return cls


def spec_named(model_type: str | None) -> ModelSpec:
    """Return the spec for an ms-swift model type, or the default spec."""
    return next((spec for spec in SPECS if model_type in spec.model_types), _DEFAULT)


def spec_of(holder: Any) -> ModelSpec:
    """Return the spec of an ms-swift model, template, engine or arguments object."""
    spec = spec_named(getattr(holder.model_meta, "model_type", None))
    if spec.media_roles or not (getattr(holder.model_meta, "is_multimodal", False) and holder.model_info):
        return spec
    return _with_roles(spec, holder.model_info.model_dir)


def spec_by_class(part: object) -> ModelSpec:
    """Return the spec of a processor or a module by its class name, since it carries no ms-swift metadata."""
    found = (spec for cls in type(part).__mro__ for spec in SPECS if spec.stem and cls.__name__.startswith(spec.stem))
    return next(found, _DEFAULT)  # the nearest class decides: vLLM's Qwen3-Omni inherits from its Qwen2.5-Omni


@functools.cache
def _with_roles(spec: ModelSpec, folder: str) -> ModelSpec:
    """Return a copy with the media for which the config has a placeholder and the model a `get_KIND_features`."""
    import transformers

    stored = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    cls = getattr(transformers, class_name(stored), None)
    if cls is None or "auto_map" in stored:  # a checkpoint's own code follows no common interface
        return spec
    config, classes = cls.config_class.from_dict(stored), vars(inspect.getmodule(cls)).values()
    kinds = [kind for kind in ("image", "audio") if any(hasattr(one, f"get_{kind}_features") for one in classes)]
    spec = copy.copy(spec)
    spec.media_roles = tuple(
        role for role in (*kinds, *_MARKERS) if kinds and isinstance(getattr(config, f"{role}_token_id", None), int)
    )
    return spec
