"""Gives a rollout's groups an order in which to arrive, and trains on it twice: with overlap and without.

A group whose question has "Slow" is held back on the trainer's side until an earlier group has run backward. Both steps
get the same completions, at a learning rate of 0. How far they differ goes into differences-RANK.jsonl.
"""

import asyncio
import copy
import json
import threading
from dataclasses import replace

from triggers import FAULTS, RANK

from swift_omni_grpo import reward
from swift_omni_grpo.utils.upstream import wrap

TRAINER = "swift_omni_grpo:OmniGRPOTrainer"
LOSSES = [("grpo", "token"), ("dapo", "token"), ("grpo", "sequence")]  # of the steps, two at a time
run, gradients, has_trained = {}, {}, threading.Event()


@reward(background=True)
async def by_content(completion, messages):
    assert threading.current_thread() is not threading.main_thread()
    await asyncio.sleep(0.01)
    return None if completion.startswith("B") else sum(map(ord, completion + messages[0]["content"])) % 7


@reward
def by_length(completion):
    assert threading.current_thread() is threading.main_thread()
    return len(completion) % 3


def overlaps():
    return run["trainer"].state.global_step % 2 == 0


@wrap(f"{TRAINER}.training_step")
def _(original, trainer, *args):
    run.setdefault("overlap", trainer.overlap)
    run["trainer"] = trainer
    trainer.overlap = run["overlap"] if overlaps() else replace(run["overlap"], rewards=False, passes=False)
    trainer._overlapped = trainer._overlapped if overlaps() else None
    trainer.loss_type, trainer.importance_sampling_level = LOSSES[trainer.state.global_step // 2]
    if trainer._step % trainer.args.steps_per_generation == 0:
        has_trained.clear()
    loss = original(trainer, *args)
    has_trained.set()
    return loss


@wrap("swift_omni_grpo.rollout.client:GuardedClient.generate")
def _(original, client, requests, config, suppressed, on_finished):
    if not overlaps():
        return copy.deepcopy(run["outputs"])
    # Lengths that differ between the groups, so that the first part is a poor estimate of the rollout's tokens.
    slow = [at for at, request in enumerate(requests) if "Slow" in request.messages[0]["content"]]
    fast = [at for at in range(len(requests)) if at not in slow]
    short = original(client, [requests[at] for at in fast], replace(config, max_tokens=2), suppressed)
    long = []
    while sum(len(output.response.choices[0].token_ids) for output in long) < 5 * len(slow):
        long = original(client, [requests[at] for at in slow], config, suppressed)
    outputs = dict(zip(fast + slow, short + long, strict=True))
    run["outputs"] = copy.deepcopy([outputs[at] for at in range(len(requests))])
    on_finished({at: [outputs[at]] for at in fast})
    assert has_trained.wait(60), "no pass ran before the rollout's end"
    return [outputs[at] for at in range(len(requests))]


@wrap(f"{TRAINER}._finish_gradient")
def _(original, trainer):
    original(trainer)
    gradient_of = lambda parameter: parameter.grad  # noqa: E731
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_grad as gradient_of
    own = {name: gradient_of(value).clone() for name, value in trainer.model.named_parameters() if value.requires_grad}
    if overlaps():
        gradients.update(own, scale=trainer._overlapped.loss_scale)
        return
    # A key's bias moves all scores alike, so its true gradient is zero and both sides hold rounding only.
    floor = 1e-4 * max(gradient.norm().item() for gradient in own.values())
    errors = [(gradients[name] - own[name]).norm().item() / max(own[name].norm().item(), floor) for name in own]
    with (FAULTS.parent / f"differences-{RANK}.jsonl").open("a") as file:
        print(json.dumps({"gradients": max(errors), "scale": gradients["scale"]}), file=file)
