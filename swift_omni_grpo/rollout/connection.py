"""Calls one guarded server over HTTP. A call is started, then polled, so requests are short and can be repeated."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import requests

from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, ServerFault
from swift_omni_grpo.rollout.remote_errors import RemoteError, unpack_error
from swift_omni_grpo.settings import Settings

PROTOCOL = 3  # raise it whenever the name or the payload of a call changes
_LONG_POLL = 1.0
_OVERDUE = 5.0  # the server ends a stuck engine itself; past this, it has failed to


class Connection:
    """An HTTP session with one server. It retries until `patience` seconds pass, and calls `alive` at each try."""

    def __init__(self, url: str, settings: Settings, alive: Callable[[], None] = lambda: None) -> None:
        self.url, self._settings, self._alive = url.rstrip("/"), settings, alive
        self.name = f"the server at {urlsplit(url).netloc.rpartition('@')[2]}"
        self._session = requests.Session()
        if settings.api_key:
            self._session.headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"

    def status(self, patience: float) -> dict[str, Any]:
        status = self._request("GET", "/omni/status", patience).json()
        if status["protocol"] != PROTOCOL:
            raise ConfigError(
                f"{self.name} runs swift-omni-grpo {status['plugin']}, whose protocol is not this trainer's. "
                "Install the same release on both sides."
            )
        return status

    def stacks(self, patience: float) -> str:
        return self._request("GET", "/omni/stacks", patience, attempt=patience).text

    def call(self, name: str, patience: float, **payload: Any) -> list[Any]:
        """Run a call on the server, and return each engine's result."""
        return self.start(name, patience, wait=_LONG_POLL, **payload)()

    def start(self, name: str, patience: float, wait: float = 0, **payload: object) -> Callable[[], list[Any]]:
        """Start a call; the returned function waits for it. `patience` bounds a silence, not the call."""
        replies = self._replies(f"/omni/calls/{uuid.uuid4().hex}", name, patience, wait, payload)
        first = next(replies)
        return lambda: [first, *replies][-1]["results"]

    def generate(self, patience: float, on_groups: Callable[[list[Any]], None], **payload: object) -> list[Any]:
        """Run a call to generate, and return each engine's result. If this raises, the server aborts the call.

        `on_groups` gets the groups that have finished since it was last called, which is at least once a second.
        """
        path = f"/omni/calls/{uuid.uuid4().hex}"
        try:
            for reply in self._replies(path, "generate", patience, _LONG_POLL, payload):
                on_groups(reply["groups"])
        except BaseException:
            with contextlib.suppress(requests.RequestException):  # it may be gone, which is then what is being raised
                self._session.delete(self.url + path, timeout=_LONG_POLL)
            raise
        return reply["results"]

    def _replies(
        self, path: str, name: str, patience: float, wait: float, payload: dict[str, object]
    ) -> Iterator[dict[str, Any]]:
        """Start a call, and yield its first reply and those of each poll, up to the one that has the results."""
        body, seen = {"name": name, "payload": payload, "deadlines": self._settings.deadlines()}, 0
        reply = self._read(self._request("PUT", path, patience, json=body, params={"wait": wait}))
        yield reply
        while "results" not in reply:
            seen += len(reply.get("groups", ()))
            reply = self._read(self._request("GET", path, patience, params={"wait": _LONG_POLL, "after": seen}))
            yield reply

    def _read(self, response: requests.Response) -> dict[str, Any]:
        reply = response.json()
        if "error" in reply:
            raise unpack_error(reply["error"], self.name)
        if reply.get("overdue", 0) > _OVERDUE:
            raise DeadlineExceeded(f"{self.name} has an engine past its deadline")
        return reply

    def _request(
        self, method: str, path: str, patience: float, attempt: float | None = None, **options: Any
    ) -> requests.Response:
        give_up = time.monotonic() + patience
        attempt = attempt or min(max(patience / 3, 2 * _LONG_POLL), 30)
        while True:
            self._alive()
            try:
                timeout = min(attempt, max(give_up - time.monotonic(), 2 * _LONG_POLL))
                return self._checked(self._session.request(method, self.url + path, timeout=timeout, **options))
            except requests.RequestException as error:
                if _was_refused(error):
                    raise ServerFault(f"{self.name} refuses connections: it is not running") from error
                if time.monotonic() > give_up:
                    raise DeadlineExceeded(f"{self.name} has not answered for {patience:g} s: {error}") from error
                time.sleep(0.1)

    def _checked(self, response: requests.Response) -> requests.Response:
        code = response.status_code
        if code == 404:
            raise ConfigError(
                f"{self.name} runs without swift-omni-grpo, so nothing could confirm that it holds the policy. "
                "Start it with `omni-grpo serve`, or add the plugin to its --external_plugins."
            )
        if code == 401:
            raise ConfigError(
                f"{self.name} admits only a trainer with its key or, if it has none, on loopback. "
                "Set OMNI_GRPO_API_KEY to one value on the server and on the trainer."
            )
        if code in (410, 502, 503, 504) or (code == 500 and not self._is_healthy()):
            raise ServerFault(f"{self.name} answered {code}: {response.text}")
        if code != 200:
            raise RemoteError(f"{self.name} answered {code}: {response.text}")
        return response

    def _is_healthy(self) -> bool:
        """Return whether /health is ok. A server that is shutting down also answers its open requests with 500."""
        try:
            return self._session.get(f"{self.url}/health", timeout=_OVERDUE).ok
        except requests.RequestException:
            return False


def _was_refused(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ConnectionRefusedError):
        error = error.__cause__ or error.__context__
    return error is not None
