"""Gives ms-swift's arguments the dry run that the doctor needs. Only those with `is_dry_run` are affected."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from swift.arguments import BaseArguments, RLHFArguments, rlhf_args, sft_args
from swift.dataset import loader
from swift.trainers import TrainerFactory

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import wrap

ROW_INDEX = "omni_grpo_index"  # the column with a row's position in its file


@patch("swift.arguments:RLHFArguments.__post_init__", "ms-swift 4.6", "it can validate a recipe without running it")
def dry_run(target: str) -> None:
    """Validating arguments takes this process for one of the run's ranks, and a loaded row does not know its line."""

    @wrap(target)
    def _validate(original: Callable[..., None], args: RLHFArguments) -> None:
        if not getattr(args, "is_dry_run", False):
            return original(args)
        with (
            temporarily(TrainerFactory, get_training_args=lambda _: SimpleNamespace()),
            temporarily(rlhf_args, set_default_ddp_config=lambda: None, is_mp=lambda: False),
            temporarily(sft_args, is_mp=lambda: False),
        ):
            return original(args)

    @wrap("swift.arguments:BaseArguments.load_dataset")
    def _load(original: Callable[..., Any], args: BaseArguments) -> Any:
        if not getattr(args, "is_dry_run", False):
            return original(args)
        read = loader.hf_load_dataset

        def read_numbered(*given: object, **options: object) -> Any:
            rows = read(*given, **options)
            return rows.add_column(ROW_INDEX, list(range(len(rows))))

        with temporarily(loader, hf_load_dataset=read_numbered):
            return original(args)
