"""Gives a run completions of $BENCH_TOKENS tokens without sampling, and times its passes, into timings.jsonl.

It works with or without the product's plugin.
"""

import ctypes
import json
import os
import random
import threading
import time

from accelerate import Accelerator
from swift.infer_engine.protocol import RolloutOutput
from swift.rlhf_trainers import GRPOTrainer
from swift.template.templates.qwen import Qwen2VLTemplate
from triggers import FAULTS

from tests.support import media
from tests.support.decoders import SMALL_IDS

# So that Qwen3-VL can have a vocabulary as small beside its layers as a 30B model's is.
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = SMALL_IDS[-2:]
seen = {"seconds": 0.0, "idle": 0, "peak": 0, "watching": True}
draws = random.Random(0)


def engine_infer(trainer, infer_requests, *_, **__):
    length = int(os.environ["BENCH_TOKENS"])

    def with_two_results(request):
        """Three turns, and an image of 200 tokens with its markers after each of the first two. No two are alike."""
        last, images = output(length - 2 * (length // 3)), list(request.images)
        turns = [[draws.randrange(32, 58) for _ in range(length // 3)] for _ in range(2)]
        messages = list(request.messages)
        for tokens in turns:
            messages += [{"role": "assistant", "content": tokens}, {"role": "tool", "content": "<image>"}]
            images.append(media.picture(FAULTS.parent / f"{draws.random()}.png", 320, 448, draws.randrange(10**6)))
        last.messages = [*messages, {"role": "assistant", "content": "A"}]
        last.response_token_ids = [*turns, last.response.choices[0].token_ids]
        last.response_loss_mask = [[1] * len(tokens) for tokens in last.response_token_ids]
        last.rollout_infos = {"images": images}
        return last

    def output(length=length):
        tokens = [draws.randrange(32, 58) for _ in range(length)]
        message = {"role": "assistant", "content": trainer.template.tokenizer.decode(tokens)}
        choice = {"index": 0, "message": message, "finish_reason": "length", "token_ids": tokens}
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        return RolloutOutput.model_validate({"response": {"model": "", "choices": [choice], "usage": usage}})

    return [with_two_results(request) if "BENCH_TOOLS" in os.environ else output() for request in infer_requests]


def time_it(owner, name):
    original = getattr(owner, name)

    def timed(*args, **kwargs):
        started = time.perf_counter()
        result = original(*args, **kwargs)
        seen["seconds"] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "_0 _1 _2 _3 mapped _5 _6 in_use _8 _9".split())  # noqa: SIM905


def allocated():
    """Bytes in use, as torch.cuda counts them. The resident size also holds what malloc keeps for later."""
    (ask := ctypes.CDLL(None).mallinfo2).restype = _MallocInfo
    info = ask()
    return info.mapped + info.in_use


def watch_memory():
    while seen["watching"]:
        seen["peak"] = max(seen["peak"], allocated())
        time.sleep(0.002)


def log(trainer, logs, *args, stock=GRPOTrainer.log, **kwargs):
    """The first step warms up and gives the peak, with the weights. The later ones give the time, unwatched."""
    if "loss" in logs:
        weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
        prompt = len(trainer._buffered_inputs[0]["model_inputs"]["input_ids"][0]) - int(os.environ["BENCH_TOKENS"])
        found = {"seconds": seen["seconds"], "GB": (seen["peak"] - seen["idle"] + weights) / 1e9, "prompt": prompt}
        with (FAULTS.parent / "timings.jsonl").open("a") as file:
            print(json.dumps(found), file=file)
        seen.update(seconds=0.0, watching=False)
    return stock(trainer, logs, *args, **kwargs)


def train(trainer, *args, stock=GRPOTrainer.train, **kwargs):
    time_it(trainer, "_get_per_token_logps_and_entropies")
    seen["idle"] = allocated()
    threading.Thread(target=watch_memory, daemon=True).start()
    return stock(trainer, *args, **kwargs)


time_it(Accelerator, "backward")
GRPOTrainer._engine_infer, GRPOTrainer.log, GRPOTrainer.train = engine_infer, log, train
