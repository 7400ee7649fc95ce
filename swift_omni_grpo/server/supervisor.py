"""Keeps a rollout server running: restarts it when it dies or reports a failed engine."""

import os
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import requests

from swift_omni_grpo.errors import RecoveryFailed
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.processes import Child, Downloads

RESTARTED = "SWIFT_OMNI_GRPO_RESTARTED"
_POLL = 0.5
_LONGEST_PAUSE = 60.0
_FORGIVEN_AFTER = 3600.0  # a server that ran this long starts the count again


def supervise(command: Sequence[str], url: str, settings: Settings, say: Callable[[str], None]) -> None:
    """Run the server, and restart it whenever it fails, until interrupted.

    Raises RecoveryFailed at the restart limit, or if the first start fails.
    """
    environment = dict(os.environ)
    restarts = 0
    while True:
        started = time.monotonic()
        with Child(command, env=environment) as server:
            was_healthy, reason = _watch(server, url, settings)
            time.sleep(2 * _POLL)  # lets the trainer read the cause
        if not was_healthy and RESTARTED not in environment:
            raise RecoveryFailed(f"The server did not start: {reason}. Its log, above, gives the cause.")
        restarts = 1 if time.monotonic() - started > _FORGIVEN_AFTER else restarts + 1
        if restarts > settings.max_restarts:
            raise RecoveryFailed(
                f"The server failed again after {settings.max_restarts} restarts (OMNI_GRPO_MAX_RESTARTS): {reason}"
            )
        pause = min(2.0 ** (restarts - 1), _LONGEST_PAUSE)
        say(f"The server failed: {reason}. Restart {restarts} of {settings.max_restarts} in {pause:g} s.")
        time.sleep(pause)
        environment[RESTARTED] = "1"


def _watch(server: Child, url: str, settings: Settings) -> tuple[bool, str]:
    """Wait for the server to fail; return whether it was ever healthy, and why it failed."""
    healthy, answered, downloads = False, time.monotonic(), Downloads(server.process.pid)
    with requests.Session() as session:
        session.trust_env = False  # a proxy has no business between a parent and its child
        if settings.api_key:  # for the reason of a failure
            session.headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        while (code := server.process.poll()) is None:
            limit = settings.stall_timeout if healthy else settings.recovery_timeout
            try:
                health = session.get(f"{url}/health", timeout=min(limit, 2)).json()
            except requests.RequestException:
                health = {}  # judged below, by how long it lasts
            if health.get("status") == "failed" and healthy:
                return healthy, health["reason"]
            # Before our server has the port, an answer may come from another that holds it.
            if health.get("status") == "ok" and (healthy or urlsplit(url).port in server.listening_ports()):
                healthy, answered = True, time.monotonic()
            elif not healthy and downloads.advanced():
                answered = time.monotonic()
            elif time.monotonic() - answered > limit:
                setting = "OMNI_GRPO_STALL_TIMEOUT" if healthy else "OMNI_GRPO_RECOVERY_TIMEOUT"
                return healthy, f"/health has not answered ok for {limit:g} s ({setting})"
            time.sleep(_POLL)
    return healthy, f"it exited with code {code}"
