"""Keeps a reward's stuck thread from holding up the exit."""

import threading
from collections.abc import Callable

from swift_omni_grpo.patches import patch
from swift_omni_grpo.rewards.timeout import IN_REWARD
from swift_omni_grpo.utils.upstream import wrap


@patch("threading:Thread.start", "Python 3.11", "a running thread can be made a daemon")
def daemon_reward_threads(target: str) -> None:
    """Python waits at exit for the threads of a reward that has run past its deadline, even if they never end."""

    @wrap(target)
    def _(original: Callable[..., None], thread: threading.Thread) -> None:
        if IN_REWARD.get():
            thread.daemon = True
        original(thread)
