import asyncio
import contextlib
import functools
import math
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.rewards import Reward
from swift_omni_grpo.rewards.guard import GuardedBatch, required_columns
from swift_omni_grpo.rewards.registry import require_columns

TEXTS = ["first answer", "second answer", "third answer"]
NONE = [None] * 3


def score(*rewards, timeout=30, **columns):
    batch = GuardedBatch(rewards, timeout)
    return [batch.score(index, TEXTS, **columns) for index in range(len(rewards))], batch.failures


def sleeps(completions):
    for text in completions:
        with contextlib.suppress(Exception):
            time.sleep(60 * text.startswith("second"))


def spins(completions):
    while True:
        pass


def backtracks(completions):
    re.match(r"(a+)+$", "a" * 64 + "!")


def catches_everything_once(completions):
    with contextlib.suppress(BaseException):
        time.sleep(60)
    threading.Event().wait(60)


def scores_any_failure_as_zero(completions):
    with contextlib.suppress(BaseException):
        time.sleep(60)
    return [0] * 3


async def waits(completions):
    await asyncio.Event().wait()


async def blocks_the_loop(completions):
    time.sleep(60)


async def lengths(completions):
    await asyncio.sleep(0)
    return [len(text) for text in completions]


@pytest.mark.parametrize(
    "reward", [sleeps, spins, backtracks, catches_everything_once, scores_any_failure_as_zero, waits, blocks_the_loop]
)
def test_a_reward_that_never_returns_costs_only_its_own_scores(reward):
    scores, (failure,) = score(reward, lambda texts: [1] * 3, timeout=0.1)
    assert scores == [NONE, [1, 1, 1]]
    assert failure.kind == "timeout" and "OMNI_GRPO_REWARD_TIMEOUT" in failure.cause
    assert reward.__name__ in failure.traceback
    assert failure.rows == ((1,) if reward is sleeps else (0, 1, 2))
    assert score(lengths) == ([[12, 13, 12]], [])


def test_the_deadline_holds_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        scores, failures = pool.submit(score, sleeps, blocks_the_loop, lambda texts: 1 / 0, timeout=0.1).result(30)
    assert scores == [NONE] * 3 and [failure.kind for failure in failures] == ["timeout", "timeout", "raised"]
    assert score(lengths) == ([[12, 13, 12]], [])


def test_a_rewards_own_alarm_works_and_does_not_cancel_the_deadline():
    def alarmed(completions):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # raises off the main thread
        signal.alarm(0)
        return [1] * 3

    async def alarmed_async(completions):
        return alarmed(completions)

    assert score(alarmed, alarmed_async) == ([[1] * 3] * 2, [])
    assert score(lambda texts: alarmed(texts) and sleeps(texts), timeout=0.1)[1][0].kind == "timeout"


def test_stuck_threads_do_not_keep_the_process_alive():
    program = """
import asyncio, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from swift_omni_grpo.patches.reward_threads import daemon_reward_threads
from swift_omni_grpo.rewards.guard import GuardedBatch

daemon_reward_threads()

def pooled(texts):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(time.sleep, [600]))

async def threaded(texts):
    await asyncio.to_thread(time.sleep, 600)

batch = GuardedBatch([pooled, threaded], 0.1)
batch.score(0, ["a"]), batch.score(1, ["a"])
later = threading.Thread()
later.start()
assert not later.daemon
sys.exit(5 + len(batch.failures))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 7


def test_the_watchdog_hears_of_a_slow_reward():
    ticks = threading.Event()
    assert GuardedBatch([lambda texts: [ticks.wait(30)]], 60, ticks.set).score(0, ["a"]) == [1]


def test_ctrl_c_is_not_a_failure_of_the_reward():
    with pytest.raises(KeyboardInterrupt):
        score(lambda texts: signal.default_int_handler(signal.SIGINT, None))


def test_values_that_are_not_finite_are_marked_and_none_stays_none():
    outputs = [math.nan, -math.inf, None], np.array([1, 2, np.inf]), (True, np.float32(0.5), 0)
    scores, failures = score(*(lambda texts, output=output: output for output in outputs))
    assert (scores, failures) == ([[math.inf, math.inf, None], [1, 2, math.inf], [1, 0.5, 0]], [])


@pytest.mark.parametrize("output", [None, 1.0, [1.0], "abc", ["1", "2", "3"], {1: 1, 2: 2, 3: 3}, [[1], [2], [3]]])
def test_a_wrong_shape_is_a_mistake_in_the_set_up(output):
    _, (failure,) = score(lambda texts: output)
    assert failure.kind == "misconfigured" and "for 3 completions" in failure.cause


def test_the_row_that_raised_is_found_in_any_kind_of_reward():
    def one(completion):
        return {"first answer": 1, "second answer": 1}[completion]

    async def batch(completions):
        return [one(text) for text in completions]

    _, failures = score(lambda texts: Reward("one", lambda text: one(text + "")).score(texts, {}), batch)
    assert [(failure.kind, failure.rows) for failure in failures] == [("raised", (2,))] * 2
    assert all("KeyError: 'third answer'" in failure.traceback for failure in failures)


def test_a_row_that_raises_in_a_per_sample_reward_costs_only_its_own_score():
    def one(completion):
        return {"first answer": 1, "third answer": math.nan}[completion]

    async def later(completion):
        return await asyncio.sleep(0, one(completion))

    plain = functools.partial(Reward("one", one).score, columns={})
    awaited = functools.partial(Reward("later", later).score_async, columns={})
    plain.omni_reward, awaited.omni_reward = plain.func.__self__, awaited.func.__self__
    scores, failures = score(plain, awaited, lambda texts: [2 * value for value in plain(texts)])
    assert scores == [[1, None, math.inf], [1, None, math.inf], NONE]
    assert [(failure.kind, failure.rows) for failure in failures] == [("raised", (1,))] * 3


@pytest.mark.parametrize("timeout", [30, None])
def test_async_rewards_run_side_by_side_on_one_loop_also_inside_a_running_one(timeout):
    queue, loops = asyncio.Queue(), set()

    async def takes(completions):
        loops.add(asyncio.get_running_loop())
        return await queue.get()

    class Gives:
        async def __call__(self, completions):
            queue.put_nowait([1, 2, 3])
            return NONE

    async def cell():
        outer = asyncio.get_running_loop()
        result = score(takes, Gives(), timeout=timeout)
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is outer
        return result

    assert score(takes, Gives(), timeout=timeout) == asyncio.run(cell()) == ([[1, 2, 3], NONE], [])
    assert len(loops) == 1


def test_with_the_guard_off_values_and_failures_pass():
    assert score(lambda texts: [-math.inf], timeout=None) == ([[-math.inf]], [])
    with pytest.raises(ZeroDivisionError):
        score(lambda texts: 1 / 0, timeout=None)


def test_a_missing_column_is_named_for_any_kind_of_reward():
    def plain(completions, solution, trainer_state, hint=None, **columns): ...

    class Orm:
        def __call__(self, completions, solution, **columns): ...

    class Published:
        omni_reward = Reward("published", lambda completion, solution: 0)

    for reward in (plain, Orm(), Published()):
        require_columns("mine", required_columns(reward), "rows", ["solution", "trainer_state"])
        with pytest.raises(ConfigError, match=r"""mine needs the column 'solution'.*\{"solutions": "solution"\}"""):
            require_columns("mine", required_columns(reward), "rows", ["messages", "solutions", "trainer_state"])
    supplies_it = functools.wraps(plain)(lambda completions, **columns: None)
    for reward in (supplies_it, functools.partial(plain, solution="A", trainer_state=None)):
        assert required_columns(reward) == []
