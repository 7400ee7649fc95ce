"""A second --external_plugins file: a reward that always varies, and faults that a test arms by writing a file.

It works with or without the product's plugin, so the fault table can inject the same faults into stock ms-swift.
"""

import asyncio
import json
import math
import sys
import traceback

import faulty_trainer
from swift.rewards import ORM, orms
from swift.rollout import MultiTurnScheduler, multi_turns
from triggers import FAULTS, RANK, fires, suffer


class Spread(ORM):
    """Differs within every group, so that the weights move unless its completions are all the same."""

    per_group = True

    def __call__(self, completions, **columns):
        step = columns["trainer_state"].global_step
        when = f"rank-{RANK}-step-{step + 1}"
        suffer(fires(f"reward-{when}"))
        if how := fires(f"pass-{when}"):
            faulty_trainer.in_the_next_training_pass(how)
        media = [columns.get(kind) or [None] * len(completions) for kind in ("videos", "audios")]
        with (FAULTS.parent / f"rewarded-{RANK}.jsonl").open("a") as file:
            prompts = [
                [m[0]["content"], video, audio] for m, video, audio in zip(columns["messages"], *media, strict=True)
            ]
            call = {"step": step + 1, "prompts": prompts, "tokens": columns["response_token_ids"]}
            in_parts = any(frame.name == "next_part" for frame in traceback.extract_stack())
            print(json.dumps(call | ({"part_of": f"step {step}"} if in_parts else {}), default=repr), file=file)
        scores = [float((index + int(RANK)) % 2) + text.count("A") / 10 for index, text in enumerate(completions)]
        return [math.inf, *scores[1:]] if fires(f"infinite-reward-{when}") else scores


class OftenTied(Spread):
    """Differs only in groups whose question says "Hard"."""

    def __call__(self, completions, **columns):
        pairs = zip(super().__call__(completions, **columns), columns["messages"], strict=True)
        return [score if "Hard" in str(messages[:2]) else 1.0 for score, messages in pairs]


class Slowly(ORM):
    """Runs in the background, as a judge does."""

    background = True

    async def __call__(self, completions, **_):
        await asyncio.sleep(0.2)
        return [len(text) / 100 for text in completions]


class Ranked(ORM):
    """Compares completions across groups, so it needs a whole batch of eight."""

    def __call__(self, completions, **_):
        assert len(completions) == 8
        return [sorted(completions).index(text) for text in completions]


class Again(MultiTurnScheduler):
    """Asks once more where the row has media."""

    def check_finished(self, request, choice, turn):
        return turn > 1 or not (request.audios or request.videos)

    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": "Sure?"})
        return {"infer_request": request}


multi_turns["again"], orms["ranked"] = Again, Ranked
orms["spread"], orms["often_tied"], orms["slowly"] = Spread, OftenTied, Slowly

if "rollout" in sys.argv[0]:
    import swift.pipelines.infer.rollout as rollout

    def with_faulty_worker(original=rollout.GRPOVllmEngine, **kwargs):
        kwargs["engine_kwargs"]["worker_cls"] = "faulty_worker.Worker"
        kwargs["engine_kwargs"]["scheduler_cls"] = "faulty_worker.Scheduler"
        return original(**kwargs)

    rollout.GRPOVllmEngine = with_faulty_worker
elif "rlhf" in sys.argv[0] or "stock" in sys.argv[0]:
    faulty_trainer.install()

if pipeline := sys.modules.get("swift.megatron.pipelines.train.sft"):
    pipeline.plot_images = lambda *_: None  # drawing each metric at the end takes longer than the run
