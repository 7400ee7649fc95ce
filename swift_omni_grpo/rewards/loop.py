"""The one event loop of all async rewards. It outlives a batch, so a reward may keep a client or a semaphore."""

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine like `asyncio.run`, also inside a running loop such as a notebook's, which waits meanwhile.

    It runs on the caller's thread: on another, a reward could not use signals, and one that blocks could not be ended.
    """
    if _loop().is_running():  # on a thread that was given up at its deadline
        _loop.cache_clear()
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    task = _loop().create_task(coroutine)
    try:
        return _loop().run_until_complete(task)
    finally:
        task.cancel()  # if interrupted, it must not go on with the next batch
        asyncio._set_running_loop(outer)
