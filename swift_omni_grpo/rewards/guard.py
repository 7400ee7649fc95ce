"""Calls batch rewards, plain or async, so that a failure costs at most one batch of scores and is reported."""

import asyncio
import contextlib
import functools
import inspect
import math
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.rewards.registry import required_parameters
from swift_omni_grpo.rewards.timeout import RewardTimeout, release_stuck_workers, with_timeout
from swift_omni_grpo.utils.deadline import background_loop
from swift_omni_grpo.utils.secrets import redact

BatchReward = Callable[..., Any]
Scores = list[float | None]
_GRACE = 1.0  # for coroutines to unwind once cancelled


@dataclass(frozen=True)
class Failure:
    """A record of how one reward failed on one batch."""

    reward: int  # its position: two rewards may share a name
    kind: Literal["raised", "timeout", "misconfigured", "non_finite"]
    cause: str
    traceback: str
    rows: tuple[int, ...]  # the positions in the batch that it may have been scoring


def is_async(reward: BatchReward) -> bool:
    """Return whether a reward is an async function, or an object with an async `__call__`."""
    return inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(type(reward).__call__)


def runs_in_background(reward: BatchReward) -> bool:
    """Return whether an async reward has asked to run on the background thread, with an attribute `background`."""
    return is_async(reward) and getattr(getattr(reward, "omni_reward", reward), "background", False) is True


def scores_groups_apart(reward: BatchReward) -> bool:
    """Return whether a reward is known to give a group the same scores whatever else is in its batch."""
    is_declared = getattr(reward, "per_group", False) is True or runs_in_background(reward)
    return is_declared or hasattr(reward, "omni_reward") or type(reward).__module__ == "swift.rewards.orm"


def required_columns(reward: BatchReward) -> list[str]:
    """Return the columns that a batch reward needs: its parameters without a default, after the completions."""
    if registered := getattr(reward, "omni_reward", None):
        return list(registered.required_columns)
    # A decorator may supply arguments itself, so the function inside it says nothing certain.
    return list(required_parameters(inspect.signature(reward, follow_wrapped=False)))


class GuardedBatch:
    """Calls the rewards on one batch, and collects their failures.

    With no `timeout` nothing is checked, but async rewards still share the event loop.
    """

    def __init__(
        self, rewards: Sequence[BatchReward], timeout: float | None, heartbeat: Callable[[], object] = object
    ) -> None:
        self._rewards, self._timeout, self._heartbeat = rewards, timeout, heartbeat
        self._awaited: dict[int, Any] = {}
        self.failures: list[Failure] = []

    def score(self, index: int, completions: Sequence[str], /, **columns: object) -> Scores:
        """Return the scores of reward `index`. None is no score, and every non-finite value comes back as infinity."""
        call = functools.partial(self._rewards[index], completions, **columns)
        if is_async(self._rewards[index]):
            call = functools.partial(self._await, index, completions, columns)
        elif self._timeout:
            call = functools.partial(with_timeout, self._timeout, call, self._heartbeat)
        if not self._timeout:
            return call()
        try:
            return _numbers(call(), len(completions))
        except (Exception, RewardTimeout) as error:
            self.failures.append(self._failure(index, error, completions))
            # A batch function that calls a `@reward` one might have changed those scores further.
            kept = getattr(error, "omni_scores", None) if hasattr(self._rewards[index], "omni_reward") else None
            return _numbers(kept or [None] * len(completions), len(completions))

    def start(self, completions: Sequence[str], columns: Mapping[str, Any]) -> Callable[[], bool]:
        """Start the async rewards in the background, and return a test of whether `score` can give their outcome."""
        self._awaited = {i: RewardTimeout() for i, reward in enumerate(self._rewards) if is_async(reward)}
        running = asyncio.run_coroutine_threadsafe(self._await_all(completions, columns), background_loop())
        # The loop cannot keep a deadline while a coroutine blocks it.
        give_up = time.monotonic() + (self._timeout or math.inf) + _GRACE
        return lambda: running.done() or time.monotonic() > give_up

    def _await(self, index: int, completions: Sequence[str], columns: Mapping[str, Any]) -> Any:
        """Return an async reward's scores. The first such call runs all the async rewards concurrently."""
        if not self._awaited:
            self._awaited = {i: RewardTimeout() for i, reward in enumerate(self._rewards) if is_async(reward)}
            everything = functools.partial(_run, self._await_all(completions, columns))
            if self._timeout:  # the loop cannot keep a deadline while a coroutine blocks it
                with contextlib.suppress(RewardTimeout):  # each reward that has not finished is marked so already
                    with_timeout(self._timeout + _GRACE, everything, self._heartbeat)
            else:
                everything()
        if isinstance(outcome := self._awaited[index], BaseException):
            raise outcome
        return outcome

    async def _await_all(self, completions: Sequence[str], columns: Mapping[str, Any]) -> None:
        async def one(index: int) -> None:
            try:
                scoring = self._rewards[index](completions, **columns)
                # Always on the same loop, to which its clients may be bound.
                if runs_in_background(self._rewards[index]) and asyncio.get_running_loop() is not background_loop():
                    scoring = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, background_loop()))
                self._awaited[index] = await scoring
            except asyncio.CancelledError as cancelled:  # its traceback shows where the reward was waiting
                self._awaited[index] = RewardTimeout().with_traceback(cancelled.__traceback__)
            except (Exception, RewardTimeout) as error:
                self._awaited[index] = error

        tasks = [asyncio.create_task(one(index)) for index in self._awaited]
        try:
            await asyncio.wait(tasks, timeout=self._timeout)
        finally:
            if [task for task in tasks if task.cancel()]:
                release_stuck_workers()
        await asyncio.wait(tasks, timeout=_GRACE / 2)

    def _failure(self, index: int, error: BaseException, completions: Sequence[str]) -> Failure:
        trace, rows = redact("".join(traceback.format_exception(error))), _rows_of(error, completions)
        if isinstance(error, RewardTimeout):
            cause = f"did not return within {self._timeout:g} s (OMNI_GRPO_REWARD_TIMEOUT)"
            return Failure(index, "timeout", cause, trace, rows)
        if isinstance(error, ConfigError):
            return Failure(index, "misconfigured", redact(str(error)), trace, rows)
        return Failure(index, "raised", redact(f"raised {type(error).__name__}: {error}"), trace, rows)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop of the other async rewards. It outlives a batch, so a reward may keep a client."""
    return asyncio.new_event_loop()


def _run(coroutine: Coroutine[None, None, None]) -> None:
    """Run a coroutine like `asyncio.run`, also inside a running loop such as a notebook's, which waits meanwhile.

    It runs on the caller's thread: on another, a reward could not use signals, and one that blocks could not be ended.
    """
    if _loop().is_running():  # on a thread that was given up at its deadline
        _loop.cache_clear()
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    task = _loop().create_task(coroutine)
    try:
        _loop().run_until_complete(task)
    finally:
        task.cancel()  # if interrupted, it must not go on with the next batch
        asyncio._set_running_loop(outer)


def _numbers(output: object, count: int) -> Scores:
    """Return a reward's output as `count` scores, or raise ConfigError. A non-finite one becomes infinity."""
    values = list(output) if isinstance(output, Iterable) and not isinstance(output, str | Mapping) else []
    if len(values) != count or not all(value is None or hasattr(value, "__float__") for value in values):
        raise ConfigError(
            f"It returned {output!r:.200} for {count} completions. Return a list with a number, or None, for each."
        )
    return [None if value is None else float(value) if math.isfinite(value) else math.inf for value in values]


def _rows_of(error: BaseException, completions: Sequence[str]) -> tuple[int, ...]:
    """Return the positions of the completions that a reward may have been scoring when it raised.

    A batch function does not say which row it was at, but its innermost frame that holds a completion does.
    """
    if (index := getattr(error, "omni_row_index", None)) is not None:
        return (index,)
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        held = {id(value) for value in frame.f_locals.values()}
        if rows := tuple(index for index, text in enumerate(completions) if id(text) in held):
            return rows
    return tuple(range(len(completions)))
