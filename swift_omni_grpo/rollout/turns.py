"""Records every turn of a multi-turn rollout, since a scheduler reports only the last."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.records import TURNS, Turn

if TYPE_CHECKING:
    from swift.infer_engine.protocol import ChatCompletionResponse, RequestConfig, RolloutInferRequest, RolloutOutput
    from swift.rollout.multi_turn import RolloutScheduler

_turns: ContextVar[list[Turn]] = ContextVar("turns")


def keep_turns(
    run_multi_turn: "Callable[..., list[RolloutOutput]]",
    *,
    requests: list[Any],
    rollout_fn: "Callable[..., list[RolloutOutput]]",
    **options: Any,
) -> list[Any]:
    """Run ms-swift's multi-turn loop for a scheduler on the trainer's side, and attach each row's turns to its output.

    That loop keeps each row's newest request in `requests`, which is how a turn is matched to its row.
    """
    kept = [[Turn.of(output.response)] for output in options["first_turn_outputs"]]

    def next_turn(asked: list[Any], config: "RequestConfig") -> list[Any]:
        outputs, rows = rollout_fn(asked, config), {id(request): row for row, request in enumerate(requests)}
        for request, output in zip(asked, outputs, strict=True):
            kept[rows[id(request)]].append(Turn.of(output.response))
        return outputs

    outputs = run_multi_turn(requests=requests, rollout_fn=next_turn, **options)
    for output, turns in zip(outputs, kept, strict=True):
        _attach(output, turns)
    return outputs


def record_turn(response: "ChatCompletionResponse") -> "ChatCompletionResponse":
    """Record a response as a turn of the `with_turns` call that asked for it, if any, and return it.

    This is for a scheduler on the server's side, whose `run` may call the engine in any way.
    """
    if (turns := _turns.get(None)) is not None:
        turns.append(Turn.of(response))
    return response


async def with_turns(
    scheduler: "RolloutScheduler", request: "RolloutInferRequest | dict[str, Any]", config: "RequestConfig"
) -> list[Any]:
    """Return one request's outputs, with their turns attached. Each call must run in an asyncio task of its own."""
    turns: list[Turn] = []
    _turns.set(turns)
    outputs = await scheduler.async_infer([request], config, use_tqdm=False)
    for output in outputs:
        if output.messages is not None and TURNS not in output.rollout_infos:
            _attach(output, turns)
    return outputs


def _attach(output: "RolloutOutput", turns: list[Turn]) -> None:
    output.rollout_infos[TURNS] = list(map(vars, turns))
