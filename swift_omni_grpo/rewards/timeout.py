"""Puts a deadline on a user's reward code, which stays on the main thread so that its own signal timeouts work."""

import concurrent.futures.thread
import signal
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from swift_omni_grpo.utils.deadline import in_background

Result = TypeVar("Result")
_SIGNAL = signal.SIGVTALRM  # SIGALRM is taken by math-verify and its like
_INTERVAL = 0.5  # seconds between interruptions, for code that catches one or blocks while it cleans up
IN_REWARD = ContextVar("in_reward", default=False)  # for the patch that makes a reward's threads daemons


class RewardTimeout(BaseException):
    """A reward ran past its deadline. It is no Exception, so that `except Exception` cannot turn it into a score."""


def with_timeout(seconds: float, action: Callable[[], Result], heartbeat: Callable[[], object] = object) -> Result:
    """Run `action`, or raise RewardTimeout. `heartbeat` is called now and then until the deadline."""
    main = threading.current_thread() is threading.main_thread()
    try:
        return (_on_main_thread if main else _in_background)(time.monotonic() + seconds, action, heartbeat)
    except RewardTimeout:
        release_stuck_workers()
        raise


def release_stuck_workers() -> None:
    """Keep Python from joining thread pools' daemon workers at exit, since one that a reward started may never end."""
    workers: Any = concurrent.futures.thread._threads_queues
    for worker in [worker for worker in workers if worker.daemon]:
        del workers[worker]


def _on_main_thread(deadline: float, action: Callable[[], Result], heartbeat: Callable[[], object]) -> Result:
    """Run `action` on the main thread, and interrupt it with a signal at the deadline."""
    done, armed, main = threading.Event(), False, threading.current_thread()
    raised: list[RewardTimeout] = []

    def interrupt(*_: object) -> None:
        if armed and time.monotonic() >= deadline:
            raised.append(RewardTimeout())
            raise raised[-1]

    def timer() -> None:
        while not done.wait(_INTERVAL if (left := deadline - time.monotonic()) < 0 else min(left, _INTERVAL)):
            if time.monotonic() < deadline:
                heartbeat()
            else:
                signal.pthread_kill(main.ident or 0, _SIGNAL)

    signal.signal(_SIGNAL, interrupt)  # it stays, disarmed: by default a late signal would end the process
    threading.Thread(target=timer, name="reward-deadline", daemon=True).start()
    # A runaway regular expression holds the GIL, so the kernel sends the signal too, by CPU time.
    signal.setitimer(signal.ITIMER_VIRTUAL, max(deadline - time.monotonic(), _INTERVAL), _INTERVAL)
    outside = IN_REWARD.set(True)
    try:
        armed = True
        result = action()
    finally:
        armed = False
        IN_REWARD.reset(outside)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
    if raised:  # a bare `except` caught it, and may have made a score of it
        raise raised[0]
    return result


def _in_background(deadline: float, action: Callable[[], Result], heartbeat: Callable[[], object]) -> Result:
    """Run `action` on a thread of its own, and abandon that at the deadline. Signals reach only the main thread."""
    outcome = in_background(action, "reward")
    while not outcome.done():
        if (left := deadline - time.monotonic()) <= 0:
            raise RewardTimeout
        heartbeat()
        concurrent.futures.wait([outcome], min(left, _INTERVAL))
    return outcome.result()
