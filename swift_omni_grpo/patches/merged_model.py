"""Mends what ms-swift saves with a merged model."""

from pathlib import Path
from typing import Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.checkpoints import without_plugins
from swift_omni_grpo.utils.host import logger, wrap


@patch("swift.pipelines.export.merge_lora:save_checkpoint", "ms-swift 4.6", "it leaves the plugins out")
def portable_merge(target: str) -> None:
    """A merged model's args.json names this machine's plugin files, so `swift infer` ends on any other."""

    @wrap(target)
    def _(original: Any, model: Any, processor: Any, output_dir: str, **options: Any) -> None:
        original(model, processor, output_dir, **options)
        if without_plugins(Path(output_dir)):
            logger.warning(
                f"{output_dir} loads no plugin by itself. For the media settings of its training, pass "
                '--external_plugins "$(omni-grpo plugin-path)", or set the variables in its omni_grpo_media.json.'
            )
