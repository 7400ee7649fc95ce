"""An --external_plugins file that spoils gradients and rewards by a plan, and records what each step changed.

$TEST_PLAN maps a step's number to its fault. Gradients and rewards are spoilt on the last rank only.
"""

import asyncio
import hashlib
import json
import math
import os
import time

import torch
from swift.rewards import ORM, AsyncORM, orms
from swift.rlhf_trainers import GRPOTrainer
from transformers import TrainerCallback
from triggers import FAULTS, RANK

PLAN = json.loads(os.environ["TEST_PLAN"])
LAST_RANK = int(RANK) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def planned(state):
    return PLAN.get(str(state.global_step + 1)) if LAST_RANK else None


class Moody(ORM):
    def __call__(self, completions, solution, trainer_state, **columns):
        fault = planned(trainer_state)
        if fault == "reward never returns":
            time.sleep(3600)
        if fault == "reward raises":
            for text in completions:
                raise KeyError(f"no score for {text}")
        scores = [float(index % 2) + text.count("A") / 10 for index, text in enumerate(completions)]
        return [math.inf, *scores[1:]] if fault == "infinite reward" else scores


class Patient(AsyncORM):
    """Its semaphore belongs to the loop of the first batch. Its scores are the same throughout, or missing."""

    gate = asyncio.Semaphore(1)

    async def __call__(self, completions, trainer_state, **columns):
        async def one():
            async with self.gate:
                await asyncio.sleep(0)
            return 5.0

        scores = await asyncio.gather(*(one() for _ in completions))
        return [None, *scores[1:]] if planned(trainer_state) == "infinite reward" else scores


orms["moody"], orms["patient"] = Moody, Patient


def digest(tensors):
    data = (tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()


class Recorder(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, args, state, control, **_):
        self.before = self.snapshot()

    def on_optimizer_step(self, args, state, control, **_):
        after = self.snapshot()
        line = {name: self.before[name] != after[name] for name in after}
        line |= {"step": state.global_step + 1, "advantages": list(self.trainer._logs["advantages"])}
        with (FAULTS.parent / f"changed-{RANK}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def snapshot(self):
        adam = self.trainer.optimizer
        while hasattr(adam, "optimizer"):
            adam = adam.optimizer
        weights = [getattr(parameter, "ds_tensor", parameter) for parameter in self.trainer.model.parameters()]
        masters = [parameter for group in adam.param_groups for parameter in group["params"]]
        moments = [torch.as_tensor(value) for state in adam.state.values() for value in state.values()]
        return {"weights": digest(weights + masters), "adam": digest(moments)}


def spoil(module, inputs, output):
    if output.requires_grad:  # a shared prompt first runs without
        output.register_hook(lambda gradient: gradient + math.inf)


def compute_loss(trainer, model, *args, stock=GRPOTrainer.compute_loss, **kwargs):
    fault, hook = planned(trainer.state), None
    if fault == "infinite gradient":
        layer = next(module for name, module in trainer.model.named_modules() if name.endswith("layers.0.mlp.up_proj"))
        hook = layer.register_forward_hook(spoil)
    loss = stock(trainer, model, *args, **kwargs)
    if hook:
        hook.remove()
    return loss * {"spike": 1e7, "nan": math.nan}.get(fault, 1)


def train(trainer, *args, stock=GRPOTrainer.train, **kwargs):
    trainer.add_callback(Recorder(trainer))
    return stock(trainer, *args, **kwargs)


GRPOTrainer.compute_loss, GRPOTrainer.train = compute_loss, train
