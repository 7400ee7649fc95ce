"""Lets transformers build a model in a process in which mcore-bridge has built one."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from transformers import PretrainedConfig


@patch("mcore_bridge.model.rope:EXTENDED_ROPE_INIT_FUNCTIONS", "mcore-bridge 1.6 with transformers 5.19", "it is local")
def default_rope(target: str) -> None:
    """mcore-bridge's default RoPE replaces transformers' own but cannot read its configs, so saving a model fails."""
    functions = resolve(target)
    original = functions["default"]

    def compute(config: "PretrainedConfig", *args: object, **kwargs: object) -> Any:
        if not hasattr(config, "rope_theta"):
            config = SimpleNamespace(**config.to_dict() | config.rope_parameters)
        return original(config, *args, **kwargs)

    functions["default"] = compute
