"""Spreads one of a trainer's calls over the server's engines, and keeps what they answer for it to poll."""

import functools
import threading
from concurrent.futures import Future
from typing import Any

from swift.rlhf_trainers.utils import chunk_list

from swift_omni_grpo.rollout.remote_errors import pack_error
from swift_omni_grpo.server.engine_process import EngineProcess
from swift_omni_grpo.server.stock_routes import SYNC_GRACE
from swift_omni_grpo.settings import Settings


class Call:
    """A call that runs on every engine. Each gets a share of the requests to generate, and all of any other payload."""

    def __init__(
        self,
        call_id: str,
        name: str,
        payload: dict[str, Any],
        deadlines: dict[str, float],
        engines: list[EngineProcess],
        settings: Settings,
    ) -> None:
        """Start the call. The trainer's `deadlines` override the server's `settings`."""
        self._id, self._engines, self._settings = call_id, engines, settings.model_copy(update=deadlines)
        self._groups: list[dict[str, Any]] = []  # in the order in which they finished
        self._shares: dict[EngineProcess, list[int]] = {}  # the positions of each engine's requests
        self._changed = threading.Condition()
        if name == "generate":
            positions = chunk_list(list(range(len(payload["requests"]))), len(engines))
            self._shares = dict(zip(engines, positions, strict=True))
            self._futures = [self._generate(engine, {**payload, "deadlines": deadlines}) for engine in engines]
        else:
            deadline = payload.get("timeout", self._settings.sync_timeout) + SYNC_GRACE
            self._futures = [engine.submit(name, payload, deadline) for engine in engines]
        for future in self._futures:
            future.add_done_callback(self._notify)

    @property
    def has_ended(self) -> bool:
        return all(future.done() for future in self._futures)

    def poll(self, seconds: float, after: int) -> dict[str, Any]:
        """Return the first error, or else the finished groups but the first `after`, and the results once all are in.

        It waits up to `seconds` while there is none of those.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended or self._error() or len(self._groups) > after, seconds)
        has_ended = self.has_ended  # read before the groups, so that none is missing from the last reply
        if error := self._error():
            return {"error": pack_error(error)}
        if has_ended:
            return {"groups": self._groups[after:], "results": [future.result() for future in self._futures]}
        return {"groups": self._groups[after:], "overdue": max(one.silence - one.deadline for one in self._engines)}

    def abort(self, position: int | None) -> None:
        """Abort the group of the request at `position`, or all groups. They come back as failed."""
        for engine, share in self._shares.items():
            if position is None or position in share:
                own = None if position is None else share.index(position)
                engine.submit("abort", {"name": self._id, "position": own}, self._settings.stall_timeout)

    def _generate(self, engine: EngineProcess, payload: dict[str, Any]) -> "Future[Any]":
        share = self._shares[engine]
        payload |= {"name": self._id, "requests": [payload["requests"][at] for at in share]}
        return engine.submit("generate", payload, self._settings.stall_timeout, functools.partial(self._add, share))

    def _add(self, share: list[int], outputs: dict[int, Any], version: str | None) -> None:
        self._groups.append({"version": version, "outputs": [[share[at], own] for at, own in outputs.items()]})
        self._notify()

    def _notify(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    def _error(self) -> BaseException | None:
        return next((error for future in self._futures if future.done() and (error := future.exception())), None)
