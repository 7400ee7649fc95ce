"""Keeps a reward's stuck thread from holding up the exit."""

import threading

from swift_omni_grpo.patches import Original, wrapping
from swift_omni_grpo.rewards.timeout import IN_REWARD


@wrapping("threading:Thread.start", "Python 3.11", "a running thread can be made a daemon")
def daemon_reward_threads(original: Original, thread: threading.Thread) -> None:
    """Python waits at exit for the threads of a reward that has run past its deadline, even if they never end."""
    if IN_REWARD.get():
        thread.daemon = True
    original(thread)
