"""Fixes what ms-swift saves with a merged or a converted model."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift.utils import is_master

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from swift.pipelines.base import SwiftPipeline
    from transformers import PreTrainedModel, ProcessorMixin


@patch("swift.pipelines.export.merge_lora:save_checkpoint", "ms-swift 4.6", "a model can hold its plugins")
def portable_merge(target: str, make_portable: Callable[[Path], None]) -> None:
    """A merged model's args.json names this machine's plugin files, so `swift infer` ends on any other."""

    @wrap(target)
    def _(
        original: Callable[..., None],
        model: "PreTrainedModel",
        processor: "ProcessorMixin",
        output_dir: str,
        **options: object,
    ) -> None:
        original(model, processor, output_dir, **options)
        make_portable(Path(output_dir))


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
