"""On the path of a plain `megatron rlhf`, this brings in what `omni-grpo train` does for a CPU."""

from swift_omni_grpo.patches.cpu.megatron import adapt_megatron_to_cpu

adapt_megatron_to_cpu()
