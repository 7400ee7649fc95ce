"""Fixes how transformers loads a mixture of experts under ZeRO-3."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_EXPERTS = re.compile(r".*\.experts\.")


@patch("transformers.modeling_utils:_load_state_dict_into_zero3_model", "transformers 5.12, 5.19", "it loads by layer")
def experts_by_layer(target: str) -> bool:
    """Under ZeRO-3 every rank fuses all layers' experts in CPU memory at once: 58 GB for Qwen3-Omni.

    The checkpoint itself is mapped from its files, which the ranks share.
    """
    if (versions.installed("transformers") or "").startswith("4."):  # which fuses nothing
        return False

    @wrap(target)
    def _(
        original: Callable[..., tuple[list[str], set[str]]],
        model: "PreTrainedModel",
        state_dict: dict[str, Any],
        *args: object,
    ) -> tuple[list[str], set[str]]:
        parts: dict[str, dict[str, Any]] = defaultdict(dict, {"": {}})
        for name, tensor in state_dict.items():
            parts[found[0] if (found := _EXPERTS.match(name)) else ""][name] = tensor
        errors, missing = zip(*(original(model, parts[key], *args) for key in sorted(parts)), strict=True)
        return [error for part in errors for error in part], set.intersection(*missing)

    return True
