"""Gives a run completions of $BENCH_TOKENS tokens without sampling, and times its passes, into timings.jsonl.

It works with or without the product's plugin.
"""

import ctypes
import json
import os
import random
import sys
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


def record(model, inputs):
    """The first step warms up and gives the peak, with the weights. The later ones give the time, unwatched."""
    weights = sum(parameter.nbytes for parameter in model.parameters())
    length = (inputs.get("seq_lens") or [len(inputs["input_ids"][0])])[0]
    found = {"seconds": seen["seconds"], "GB": (seen["peak"] - seen["idle"] + weights) / 1e9, "length": length}
    with (FAULTS.parent / "timings.jsonl").open("a") as file:
        print(json.dumps(found), file=file)
    seen.update(seconds=0.0, watching=False)


def begin(trainer, without_gradients):
    time_it(trainer, without_gradients)
    seen["idle"] = allocated()
    threading.Thread(target=watch_memory, daemon=True).start()


def log(trainer, logs, *args, stock=GRPOTrainer.log, **kwargs):
    if "loss" in logs:
        record(trainer.model, trainer._buffered_inputs[0]["model_inputs"])
    return stock(trainer, logs, *args, **kwargs)


def train(trainer, *args, stock=GRPOTrainer.train, **kwargs):
    begin(trainer, "_one_pass" if hasattr(trainer, "_one_pass") else "_get_per_token_logps_and_entropies")
    return stock(trainer, *args, **kwargs)


def run_train_step(trainer, *args):
    if not seen["idle"]:
        begin(trainer, "_maybe_compute_logps")
    # ms-swift wants as many groups in a step as a micro-batch has rows, which would take eight times as long.
    trainer.get_num_iters_per_step, size = lambda: 1, int(os.environ["BENCH_MICRO_BATCH"])
    trainer.micro_batch_size = trainer.args.micro_batch_size = size
    trainer.args.num_microbatches = trainer.args.global_batch_size // size
    result = base.BaseMegatronTrainer.run_train_step(trainer, *args)
    record(trainer.unwrapped_models[0], trainer._buffered_inputs[0][0])
    return result


if "megatron" in sys.argv[0]:
    from megatron.core.pipeline_parallel import schedules
    from swift.megatron.trainers import MegatronGRPOTrainer, base

    time_it(schedules, "forward_backward_no_pipelining")
    MegatronGRPOTrainer._colocate_rollout, MegatronGRPOTrainer.run_train_step = engine_infer, run_train_step
else:
    time_it(Accelerator, "backward")
    GRPOTrainer._engine_infer, GRPOTrainer.log, GRPOTrainer.train = engine_infer, log, train
