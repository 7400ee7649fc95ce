"""Gives a run completions of $BENCH_TOKENS tokens without sampling, and times its passes, into timings.jsonl.

It works with or without the product's plugin. A first step of short prompts loads the kernels.
"""

import json
import os
import random
import time
from pathlib import Path

import psutil
from accelerate import Accelerator
from swift.infer_engine.protocol import RolloutOutput
from swift.rlhf_trainers import GRPOTrainer
from swift.template.templates.qwen import Qwen2VLTemplate
from triggers import FAULTS

from tests.support.decoders import SMALL_IDS

# So that Qwen3-VL can have a vocabulary as small beside its layers as a 30B model's is.
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = SMALL_IDS[-2:]
seen = {"seconds": 0.0, "idle": 0}
draws = random.Random(0)


def engine_infer(trainer, infer_requests, *_, **__):
    length = int(os.environ["BENCH_TOKENS"]) if trainer.state.global_step else 2

    def output():
        tokens = [draws.randrange(32, 58) for _ in range(length)]
        message = {"role": "assistant", "content": trainer.template.tokenizer.decode(tokens)}
        choice = {"index": 0, "message": message, "finish_reason": "length", "token_ids": tokens}
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        return RolloutOutput.model_validate({"response": {"model": "", "choices": [choice], "usage": usage}})

    return [output() for _ in infer_requests]


def time_it(owner, name):
    original = getattr(owner, name)

    def timed(*args, **kwargs):
        started = time.perf_counter()
        result = original(*args, **kwargs)
        seen["seconds"] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


def log(trainer, logs, *args, stock=GRPOTrainer.log, **kwargs):
    """After each step. The peak is that of the passes, above what the process holds between steps, plus the weights."""
    if "loss" in logs:
        status = Path("/proc/self/status").read_text()
        weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
        peak = 1024 * int(status.partition("VmHWM:")[2].split()[0]) - seen["idle"] + weights
        prompt = len(trainer._buffered_inputs[0]["model_inputs"]["input_ids"][0]) - int(os.environ["BENCH_TOKENS"])
        with (FAULTS.parent / "timings.jsonl").open("a") as file:
            print(json.dumps({"seconds": seen["seconds"], "GB": peak / 1e9, "prompt": prompt}), file=file)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        seen.update(seconds=0.0, idle=psutil.Process().memory_info().rss)
    return stock(trainer, logs, *args, **kwargs)


def train(trainer, *args, stock=GRPOTrainer.train, **kwargs):
    time_it(trainer, "_get_per_token_logps_and_entropies")
    return stock(trainer, *args, **kwargs)


time_it(Accelerator, "backward")
GRPOTrainer._engine_infer, GRPOTrainer.log, GRPOTrainer.train = engine_infer, log, train
