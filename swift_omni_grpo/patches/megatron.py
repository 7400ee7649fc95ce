"""Fixes the saving of a model that is trained with Megatron, or converted from or to its format."""

import shutil
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swift.utils import is_master

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import resolve, wrap

if TYPE_CHECKING:
    from swift.pipelines.base import SwiftPipeline
    from transformers import PretrainedConfig


@patch("swift.pipelines.base:SwiftPipeline.main", "ms-swift 4.6", "it copies a checkpoint's other files")
def portable_conversion(target: str, carried: list[str]) -> None:
    """A conversion from or to Megatron's format copies args.json, but not the media settings and plugins beside it."""

    @wrap(target)
    def _(original: Callable[..., Any], pipeline: "SwiftPipeline") -> Any:
        result, args = original(pipeline), pipeline.args
        for source in (Path(args.ckpt_dir, name) for name in carried if is_master()):
            if source.is_dir():
                shutil.copytree(source, Path(args.output_dir, source.name), dirs_exist_ok=True)
            elif source.exists():
                shutil.copy(source, args.output_dir)
        return result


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
