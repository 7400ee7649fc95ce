"""Keeps the ranks of an FSDP run in step when their batches hold different kinds of media."""

import sys

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import resolve


@patch("swift.utils:is_deepspeed_enabled", "ms-swift 4.6", "its dummy passes cover FSDP")
def towers_under_fsdp(target: str) -> None:
    """Without some kind of media, a rank runs that tower on a dummy only under DeepSpeed, so FSDP's ranks diverge."""
    stock = resolve(target)
    for name, module in list(sys.modules.items()):
        is_of_a_model = name.startswith(("swift.model.models.", "swift.template.templates."))
        if is_of_a_model and vars(module).get("is_deepspeed_enabled") is stock:
            vars(module)["is_deepspeed_enabled"] = lambda: True
