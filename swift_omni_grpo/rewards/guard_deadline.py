"""Puts a deadline on a user's reward code, which stays on the main thread so that its own signal timeouts work."""

import concurrent.futures.thread
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from swift_omni_grpo.utils.deadline import in_background
from swift_omni_grpo.utils.overrides import temporarily

Result = TypeVar("Result")
_SIGNAL = signal.SIGVTALRM  # SIGALRM is taken by math-verify and its like
_AGAIN = 0.5  # seconds between interruptions, for code that catches one or blocks while it cleans up


class Overdue(BaseException):
    """A reward ran past its deadline. It is no Exception, so that `except Exception` cannot turn it into a score."""


def within(seconds: float, action: Callable[[], Result], alive: Callable[[], object] = object) -> Result:
    """Run `action`, or raise Overdue. `alive` is called now and then until the deadline."""
    main = threading.current_thread() is threading.main_thread()
    try:
        return (_interrupted if main else _abandoned)(time.monotonic() + seconds, action, alive)
    except Overdue:
        release_stuck_workers()
        raise


def release_stuck_workers() -> None:
    """Keep Python from joining thread pools' daemon workers at exit, since one that a reward started may never end."""
    workers: Any = concurrent.futures.thread._threads_queues
    for worker in [worker for worker in workers if worker.daemon]:
        del workers[worker]


def _interrupted(deadline: float, action: Callable[[], Result], alive: Callable[[], object]) -> Result:
    """Run `action` on the main thread, and interrupt it with a signal at the deadline."""
    done, armed, main = threading.Event(), False, threading.current_thread()
    raised: list[Overdue] = []

    def interrupt(*_: object) -> None:
        if armed and time.monotonic() >= deadline:
            raised.append(Overdue())
            raise raised[-1]

    def ring() -> None:
        while not done.wait(_AGAIN if (left := deadline - time.monotonic()) < 0 else min(left, _AGAIN)):
            if time.monotonic() < deadline:
                alive()
            else:
                signal.pthread_kill(main.ident or 0, _SIGNAL)

    signal.signal(_SIGNAL, interrupt)  # it stays, disarmed: by default a late signal would end the process
    threading.Thread(target=ring, name="reward-deadline", daemon=True).start()
    # A runaway regular expression holds the GIL, so the kernel rings too, by CPU time.
    signal.setitimer(signal.ITIMER_VIRTUAL, max(deadline - time.monotonic(), _AGAIN), _AGAIN)
    try:
        # Threads inherit this flag, so none that the action starts can keep the process from ending.
        with temporarily(main, _daemonic=True):
            try:
                armed = True
                result = action()
            finally:
                armed = False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
    if raised:  # a bare `except` caught it, and may have made a score of it
        raise raised[0]
    return result


def _abandoned(deadline: float, action: Callable[[], Result], alive: Callable[[], object]) -> Result:
    """Run `action` on a thread of its own, and abandon that at the deadline. Signals reach only the main thread."""
    outcome = in_background(action, "reward")
    while not outcome.done():
        if (left := deadline - time.monotonic()) <= 0:
            raise Overdue
        alive()
        concurrent.futures.wait([outcome], min(left, _AGAIN))
    return outcome.result()
