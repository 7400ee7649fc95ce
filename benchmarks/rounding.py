"""How much of a young LoRA update survives a merge into bf16, on the released SmolLM2-135M-Instruct."""

import contextlib
from copy import deepcopy
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift_omni_grpo.weight_sync.merging import Rounding, adapted_layers, merged

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def log_probs(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def as_served(policy: torch.nn.Module, rounding: Rounding | None) -> torch.nn.Module:
    """Return the policy in fp32, with the weights that a merge into its bf16 base gives."""
    half = deepcopy(policy)
    for parameter in half.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    with contextlib.ExitStack() as stack:
        for _, layer in adapted_layers(half, ""):
            stack.enter_context(merged(layer, rounding))
        return deepcopy(half).float()


def main() -> None:
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(MODEL)(Path("LICENSE").read_text(), return_tensors="pt").input_ids
    model, held_out = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16), ids[:, 1700:1900]
    in_bf16, base = log_probs(model, held_out), log_probs(model.float(), held_out)
    print(f"Computing in bf16 moves a log-prob by {(in_bf16 - base).abs().mean():.4f}")
    policy = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([parameter for parameter in policy.parameters() if parameter.requires_grad], 1e-5)
    for step, batch in enumerate(ids.split(64, 1)[:24], 1):
        policy(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (4, 24):
            effect = log_probs(policy, held_out) - base
            for name, rounding in {"nearest": None, "stochastic": Rounding()}.items():
                served = log_probs(as_served(policy, rounding), held_out) - base
                kept, gap = served @ effect / (effect @ effect), (served - effect).abs().mean()
                print(f"Step {step}, {name}: keeps {kept:.0%} of the effect; gap {gap:.4f}")


if __name__ == "__main__":
    main()
