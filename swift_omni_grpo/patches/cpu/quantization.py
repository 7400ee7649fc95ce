"""Lets a model that bitsandbytes has quantized to 4 bits train on a CPU after it has sampled."""

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import replace


@patch("bitsandbytes.nn.modules:has_avx512bf16", "bitsandbytes 0.51", "training undoes the repacking")
def cpu_trainable_4bit(target: str) -> None:
    """With AVX512-BF16, the first sampling repacks 4-bit weights for good, for a kernel that has no backward pass."""
    replace(target, lambda: False)
