"""Puts a deadline on calls that have no timeout of their own."""

import asyncio
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from swift_omni_grpo.errors import DeadlineExceeded

T = TypeVar("T")


def in_background(function: Callable[[], T], name: str) -> "Future[T]":
    """Run `function` on a daemon thread, and return its future.

    An executor would not do, since Python joins its threads at exit, stuck or not.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of async tools and background rewards. A daemon thread keeps it running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="background loop", daemon=True).start()
    return loop


def within(seconds: float, what: str, function: Callable[[], T]) -> T:
    """Return the result of `function`, or raise DeadlineExceeded. A late call is abandoned, not stopped."""
    future = in_background(function, what)
    if not wait([future], seconds).done:
        raise DeadlineExceeded(f"{what} did not finish within {seconds:g} s")
    return future.result()
