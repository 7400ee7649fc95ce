"""Fixes the saving of a merged model, and of one that is trained with Megatron or converted from or to its format."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swift.utils import is_master

from swift_omni_grpo.media import active_settings
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.upstream import resolve, wrap

if TYPE_CHECKING:
    from swift.pipelines.base import SwiftPipeline
    from transformers import PretrainedConfig


@patch("swift.pipelines.export.merge_lora:save_checkpoint", "ms-swift 4.6", "a model can hold its plugins")
def portable_merge(target: str, max_pixels: int | None) -> None:
    """A merged model's args.json names this machine's plugin files, so `swift infer` ends on any other.

    The trainers' checkpoints are portable as they are saved, but not those of `swift sft` or of earlier releases.
    """

    @wrap(target)
    def _(original: Original, model: object, processor: object, output_dir: str, **options: object) -> None:
        original(model, processor, output_dir, **options)
        active_settings.make_portable(Path(output_dir), max_pixels)


@wrapping("swift.pipelines.base:SwiftPipeline.main", "ms-swift 4.6", "it copies a checkpoint's other files")
def portable_conversion(original: Original, pipeline: "SwiftPipeline") -> Any:
    """A conversion from or to Megatron's format copies args.json, but not the media settings and plugins beside it."""
    result, args = original(pipeline), pipeline.args
    for source in (Path(args.ckpt_dir, name) for name in active_settings.CARRIED if is_master()):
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
