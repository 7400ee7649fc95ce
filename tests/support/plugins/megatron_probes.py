"""Records what Megatron's steps do, with or without the product's plugin, in step-N-rank-R.pt."""

import os

import torch
from swift.megatron.trainers.base import BaseMegatronTrainer
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling
from triggers import FAULTS, RANK

from swift_omni_grpo.patches import cpu
from swift_omni_grpo.utils.upstream import wrap

clips = {"vision": 0, "audio": 0}  # that have gone through a tower, dummies included


def count(kind, tower, shapes):
    def forward(module, *args, stock=tower.forward, **kwargs):
        clips[kind] += len(kwargs[shapes])
        return stock(module, *args, **kwargs)

    tower.forward = forward


count("vision", modeling.Qwen3OmniMoeVisionEncoder, "grid_thw")
count("audio", modeling.Qwen3OmniMoeAudioEncoder, "feature_lens")


def run_train_step(trainer, *args, stock=BaseMegatronTrainer.run_train_step):
    """With its sync, its evaluation and its save."""
    parameters = dict(trainer.unwrapped_models[0].named_parameters())
    before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    clips.update(vision=0, audio=0)
    result = stock(trainer, *args)
    record = {
        "changed": [name for name, parameter in parameters.items() if not parameter.equal(before[name])],
        "gradients": {name: p.main_grad.clone() for name, p in parameters.items() if p.requires_grad},
        "clips": clips,
    }
    torch.save(record, FAULTS.parent / f"step-{trainer.state.iteration}-rank-{RANK}.pt")
    return result


BaseMegatronTrainer.run_train_step = run_train_step

if "TEST_STOCK" in os.environ:  # only what a CPU needs
    cpu.adapt_vllm_to_cpu()
    wrap("swift.arguments.base_args.model_args:ModelArguments.__post_init__")(
        lambda original, args: (original(args), cpu.adapt_arguments_to_cpu(args))
    )
