"""The demo's miniature, made sensitive enough that a wrong position or a misplaced embedding shows."""

import torch
from safetensors.torch import load_file, save_file

from swift_omni_grpo.tools.demo.miniature import build_miniature


def build_test_miniature(family, folder, **options):
    build_miniature(family, folder, **{"audio_window": 40} | options)
    weights = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if name.startswith("thinker.model.") and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight *= 4  # attention that is far from uniform
        elif name.endswith(".bias") and "audio_tower.conv" in name:
            weight.normal_(std=0.3, generator=generator)  # as in a trained model, padding is then not silent
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
