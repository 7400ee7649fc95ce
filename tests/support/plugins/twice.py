"""Trains on each rollout twice at a learning rate of 0: as stock ms-swift computes it, then with the optimizations.

Writes how far the second step's log-probs and gradients are from the first's, into differences-RANK.jsonl.
"""

import copy
import json
import os

import torch
from triggers import FAULTS, RANK

from swift_omni_grpo.compute.optimizations import ALL
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.upstream import wrap

TRAINER = "swift_omni_grpo.backends.transformers.step:OmniGRPOTrainer"
seen = {"stock": {}, "ours": {}}
run = {}


def side():
    return "ours" if run["trainer"].state.global_step % 2 else "stock"


def count_tokens(module, inputs, output):
    mine = seen[side()]
    mine["tokens"] = mine.get("tokens", 0) + output.last_hidden_state.shape[:2].numel() * mine.get("in_a_pass", 0)


@wrap(f"{TRAINER}.train")
def _(original, trainer, *args, **kwargs):
    run.update(trainer=trainer)
    # Tokens as the language model gets them. Under checkpointing its layers run again, but it does not.
    spec_of(trainer.template).language_model(trainer.model).register_forward_hook(count_tokens)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:  # at zero, A would get no gradient and the reference would equal the policy
            values = getattr(parameter, "ds_tensor", parameter).data
            values.copy_(torch.randn(values.shape, generator=generator) / 20)
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_grad

        @wrap("deepspeed.runtime.engine:DeepSpeedEngine.step")
        def _(step, engine, *args, **kwargs):
            note_gradients(safe_get_full_grad)
            return step(engine, *args, **kwargs)

    else:
        wrap("accelerate.optimizer:AcceleratedOptimizer.step")(
            lambda step, *args: (note_gradients(lambda parameter: parameter.grad), step(*args))
        )
    return original(trainer, *args, **kwargs)


@wrap(f"{TRAINER}._rollout_samples")
def _(original, trainer, inputs):
    if side() == "stock":
        run["allowed"], trainer.passes.allowed = trainer.passes.allowed, trainer.passes.allowed.without(ALL, "a test")
    else:
        trainer.passes.allowed = run["allowed"]
    # Stock's padding_free needs flash attention, which a packed batch never calls.
    trainer.template.padding_free = side() == "ours" and "TEST_PADDING_FREE" in os.environ
    if side() == "stock":
        run["samples"] = original(trainer, inputs)
    seen[side()] = {"logps": [], "computed": [], "entropies": [], "tokens": 0}
    return copy.deepcopy(run["samples"])


@wrap(f"{TRAINER}._get_per_token_logps_and_entropies")
def _(original, trainer, model, inputs, batch, **options):
    mine = seen[side()]
    mine["in_a_pass"] = torch.is_grad_enabled()
    logps, entropies = original(trainer, model, inputs, batch, **options)
    mine["in_a_pass"] = False
    if torch.is_grad_enabled():
        old = logps if batch.old_per_token_logps is None else batch.old_per_token_logps
        passes = [values for values in (old, batch.ref_per_token_logps, logps) if values is not None]
        mine["logps"] += [values.detach()[batch.completion_mask] for values in passes]
        mine["computed"] += [batch.computed_mask[batch.completion_mask]] * len(passes)
        mine["entropies"].append(torch.zeros(1) if entropies is None else entropies.detach()[batch.completion_mask])
        mine["skipped_old_pass"] = batch.old_per_token_logps is None
        mine["lengths"] = sorted({*mine.get("lengths", ()), *batch.completion_mask.sum(1).tolist()})
    return logps, entropies


def note_gradients(gradient_of):
    trained = {name: value for name, value in run["trainer"].model.named_parameters() if value.requires_grad}
    seen[side()]["gradients"] = {name: gradient_of(value).clone() for name, value in trained.items()}
    if side() == "stock":
        return
    stock, ours = seen["stock"], seen["ours"]
    # A key's bias moves all scores alike, so its true gradient is zero and both sides hold rounding only.
    floor = 1e-4 * max(gradient.norm().item() for gradient in stock["gradients"].values())
    errors = {
        name: (ours["gradients"][name] - gradient).norm().item() / max(gradient.norm().item(), floor)
        for name, gradient in stock["gradients"].items()
    }
    gaps = {key: (torch.cat(stock[key]) - torch.cat(ours[key])).abs() for key in ("logps", "entropies")}
    gaps["logps"] *= torch.cat(ours["computed"])
    record = {key: gap.max().item() for key, gap in gaps.items()}
    record |= {"gradients": errors, "tokens": [stock["tokens"], ours["tokens"]], "lengths": ours["lengths"]}
    record["skipped_old_pass"] = [stock["skipped_old_pass"], ours["skipped_old_pass"]]
    with (FAULTS.parent / f"differences-{RANK}.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")
