"""Lets concurrent calls share an engine's generation, and sends each group back as soon as it has finished."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastapi.encoders import jsonable_encoder
from swift.infer_engine.protocol import RequestConfig

from swift_omni_grpo.media import reading
from swift_omni_grpo.rollout.generation import Generation, Request
from swift_omni_grpo.rollout.remote_errors import pack_error
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.rows import RowFailure

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from swift.infer_engine import GRPOVllmEngine

_HEARTBEAT = 0.25
_READ_EVERY = 0.02


@dataclass
class _Call:
    """An open call to generate. Its groups are its requests with equal prompts."""

    id: int
    name: str  # the client's, by which it can abort
    unsent: dict[str, list[Request]] = field(default_factory=lambda: defaultdict(list))  # by group
    finished: Counter[str] = field(default_factory=Counter)


class Stream:
    """One generation and the calls that share it. While any is open, this reads the engine's pipe for more."""

    def __init__(
        self,
        engine: "GRPOVllmEngine",
        settings: Settings,
        pipe: "Connection",
        send: Callable[[int | None, dict[str, Any]], None],
        require_version: Callable[[str], None],
    ) -> None:
        """`send` takes a call's id and a message, and `require_version` raises unless the engine has those weights."""
        self.generation = Generation(engine, settings, self._report)
        self._pipe, self._send, self._require_version = pipe, send, require_version
        self._reads_media = reading.reads_for(engine.template)
        self._calls: dict[int, _Call] = {}
        self._call_of: dict[Request, _Call] = {}
        self._phase, self._last_heartbeat, self._last_read = "", 0.0, 0.0

    def join(self, call_id: int, payload: dict[str, Any]) -> None:
        """Add a call's requests, or else answer it with the error that keeps them out."""
        try:
            self._require_version(payload["version"])
            requests = self.generation.add(payload["requests"], RequestConfig(**payload["config"]))
        except Exception as error:
            return self._send(call_id, {"error": pack_error(error)})
        call = self._calls[call_id] = _Call(call_id, payload["name"])
        for request in requests:
            call.unsent[request.key].append(request)
            self._call_of[request] = call
        self._end_if_sent(call)

    def send_finished(self) -> None:
        """Send the groups that have finished, and end each call that has no more."""
        while self._calls and self.generation.finished:
            request = self.generation.finished.popleft()
            call, key = self._call_of.pop(request), request.key
            call.finished[key] += 1
            if call.finished[key] == len(call.unsent[key]):
                group = {one.position: jsonable_encoder(one.outputs) for one in call.unsent.pop(key)}
                self._send(call.id, {"group": group})
                self._end_if_sent(call)

    def fail(self, reply: dict[str, Any]) -> None:
        """End every open call with the same reply."""
        for call_id in self._calls:
            self._send(call_id, reply)

    def _end_if_sent(self, call: _Call) -> None:
        if not call.unsent:
            del self._calls[call.id]
            self._send(call.id, {"result": dict(reading.engine().take_counts()) if self._reads_media else {}})

    def _abort(self, name: str, position: int | None) -> None:
        """Abort the group of the request at `position` in the call `name`, or all its groups."""
        for call in self._calls.values():
            for group in call.unsent.values() if call.name == name else ():
                if position is None or any(request.position == position for request in group):
                    self.generation.fail(group, RowFailure("aborted", "its client aborted it"))

    def _report(self, phase: str) -> None:
        """Send and read what is due. It is called for every token, so it does not walk over the requests."""
        now = time.monotonic()
        if phase != self._phase or now - self._last_heartbeat > _HEARTBEAT:
            self._phase, self._last_heartbeat = phase, now
            self._send(None, {"progress": {"phase": phase, "tokens": self.generation.tokens}})
        if now - self._last_read > _READ_EVERY:
            self._last_read = now
            while self._calls and self._pipe.poll():  # until those have ended, the other side sends only these two
                call_id, name, payload = self._pipe.recv()["args"]
                if name == "generate":
                    self.join(call_id, payload)
                else:
                    self._abort(**payload)
                    self._send(call_id, {"result": None})
        self.send_finished()
