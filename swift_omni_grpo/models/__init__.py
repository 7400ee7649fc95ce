"""One file for each family of models. Other code asks a spec what a model has, never which model it is."""

from typing import Any

from swift_omni_grpo.models.qwen2_5_omni import Qwen2_5Omni
from swift_omni_grpo.models.qwen3_5 import Qwen3_5
from swift_omni_grpo.models.qwen3_omni import Qwen3Omni
from swift_omni_grpo.models.qwen_vl import Qwen2_5VL, Qwen3VL
from swift_omni_grpo.models.spec import ModelSpec

SPECS = (Qwen2_5Omni(), Qwen3Omni(), Qwen2_5VL(), Qwen3VL(), Qwen3_5())
_OTHER = ModelSpec()


def spec_named(model_type: str | None) -> ModelSpec:
    return next((spec for spec in SPECS if model_type in spec.model_types), _OTHER)


def spec_of(holder: Any) -> ModelSpec:
    """Of an ms-swift model, template, engine or arguments object."""
    return spec_named(getattr(holder.model_meta, "model_type", None))


def spec_by_class(part: object) -> ModelSpec:
    """Of a processor or a module, which knows nothing of ms-swift."""
    found = (spec for cls in type(part).__mro__ for spec in SPECS if spec.stem and cls.__name__.startswith(spec.stem))
    return next(found, _OTHER)  # the nearest class decides: vLLM's Qwen3-Omni inherits from its Qwen2.5-Omni
