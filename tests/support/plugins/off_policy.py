"""Shifts vLLM's log-probs in training. TEST_GAPS is {"step": gap}. Also records the loss's corrections."""

import json
import os
from dataclasses import replace

from triggers import FAULTS, RANK, fires

from swift_omni_grpo.errors import ParityError
from swift_omni_grpo.utils.upstream import wrap

TRAINER = "swift_omni_grpo.backends.transformers.step:OmniGRPOTrainer"
GAPS = json.loads(os.environ.get("TEST_GAPS", "{}"))


@wrap(f"{TRAINER}._generate_completions")
def _(original, trainer, samples):
    samples = original(trainer, samples)
    gap = GAPS.get(str(trainer.state.global_step + 1), 0) * trainer.model.training
    for sample in samples:
        sample.vllm_turns = tuple(replace(turn, logps=[p - gap for p in turn.logps]) for turn in sample.vllm_turns)
    return samples


@wrap(f"{TRAINER}._get_rollout_is_correction")
def _(original, trainer, old, reported, mask):
    log_ratio, weights = original(trainer, old, reported, mask)
    with (FAULTS.parent / f"corrections-{RANK}.jsonl").open("a") as file:
        print(json.dumps((old - reported)[mask].tolist()), file=file)
    return log_ratio, weights


@wrap("swift_omni_grpo.rollout.client:GuardedClient.generate")
def _(original, *args):
    if fires("client-error"):
        raise ParityError("injected on the main rank")
    return original(*args)
