"""Has Megatron learn from one rollout twice: as stock ms-swift computes it, then with the optimizations."""

import copy

import torch

from swift_omni_grpo.compute.optimizations import ALL
from swift_omni_grpo.utils.upstream import wrap

kept = {}


@wrap("swift_omni_grpo.backends.megatron.step:OmniMegatronTrainer._generate_completions")
def _(original, trainer, samples):
    if not kept:
        kept.update(samples=original(trainer, samples), allowed=trainer.passes.allowed)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in trainer.unwrapped_models[0].named_parameters():
            if "lora_B" in name:  # at zero, A would get no gradient. This is too little for the mismatch check
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 1e-7)
    trainer.passes.allowed = kept["allowed"] if trainer.backend.step else kept["allowed"].without(ALL, "a test")
    return copy.deepcopy(kept["samples"])
