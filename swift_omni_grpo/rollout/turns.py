"""Keeps each turn of a rollout under a scheduler, which reports only its last."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from swift_omni_grpo.records import TURNS, Turn
from swift_omni_grpo.utils.overrides import temporarily

_turns: ContextVar[list[Turn]] = ContextVar("turns")


def keep_turns(run_multi_turn: Any, *, requests: list[Any], rollout_fn: Any, **options: Any) -> list[Any]:
    """ms-swift's loop for a scheduler on the trainer's side. It keeps each row's newest request in `requests`."""
    kept = [[Turn.of(output.response)] for output in options["first_turn_outputs"]]

    def next_turn(asked: list[Any], config: Any) -> list[Any]:
        outputs, rows = rollout_fn(asked, config), {id(request): row for row, request in enumerate(requests)}
        for request, output in zip(asked, outputs, strict=True):
            kept[rows[id(request)]].append(Turn.of(output.response))
        return outputs

    outputs = run_multi_turn(requests=requests, rollout_fn=next_turn, **options)
    for output, turns in zip(outputs, kept, strict=True):
        _attach(output, turns)
    return outputs


@contextlib.contextmanager
def listening_to(engine: Any) -> Iterator[None]:
    """For a scheduler on the server's side, whose `run` may call the engine in any way."""
    infer = engine.infer_async

    async def heard(*args: Any, **kwargs: Any) -> Any:
        response = await infer(*args, **kwargs)
        if hasattr(response, "choices"):  # a stream has none
            _turns.get([]).append(Turn.of(response))
        return response

    with temporarily(engine, infer_async=heard):
        yield


async def with_turns(scheduler: Any, request: Any, config: Any) -> list[Any]:
    """One request's outputs. It must have a task of its own."""
    turns: list[Turn] = []
    _turns.set(turns)
    outputs = await scheduler.async_infer([request], config, use_tqdm=False)
    for output in outputs:
        if output.messages is not None:
            _attach(output, turns)
    return outputs


def _attach(output: Any, turns: list[Turn]) -> None:
    output.rollout_infos[TURNS] = list(map(vars, turns))
