"""Lets `megatron rlhf` take --async_generate."""

from typing import TYPE_CHECKING

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.patches import Original, wrapping
from swift_omni_grpo.utils.overrides import temporarily

if TYPE_CHECKING:
    from swift.megatron.arguments import MegatronRLHFArguments


@wrapping("swift.megatron.arguments.megatron_args:RLHFMegatronArgumentsMixin._init_grpo", "ms-swift 4.6", "it takes it")
def megatron_async_generate(original: Original, args: "MegatronRLHFArguments") -> None:
    """Megatron's arguments refuse `--async_generate`, which the plugin's trainer has."""
    require_async_support(args)
    with temporarily(args, async_generate=False):
        original(args)


def require_async_support(args: "MegatronRLHFArguments") -> None:
    """Raise ConfigError for the flags with which `swift rlhf` refuses --async_generate too."""
    if args.async_generate and (args.vllm_mode != "server" or args.multi_turn_scheduler):
        raise ConfigError(
            "async_generate needs vllm_mode: server, and no multi_turn_scheduler on the trainer. Change those, or "
            "remove it."
        )
