"""Controls an engine process from the HTTP process."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psutil

from swift_omni_grpo.errors import ServerFault
from swift_omni_grpo.rollout.remote_errors import unpack_error
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.processes import Downloads, descendants, is_alive, kill_all
from swift_omni_grpo.utils.stacks import read_stacks
from swift_omni_grpo.utils.upstream import logger

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_IDLE_PING = 2.0
_COMMAND: dict[str, Any] = {"type": "fire_and_forget", "method": "omni_call"}  # which sends its own replies
_PHASES = dict.fromkeys(("open_link", "open_stock_link", "begin", "bucket", "commit"), "sync") | {"ping": "idle"}
# The outputs of a group's requests by their positions in the call, and the version of the weights that sampled them.
OnGroup = Callable[[dict[int, Any], str | None], None]


@dataclass(eq=False)
class _Call:
    """A call to an engine that is queued or in progress."""

    name: str
    payload: dict[str, Any]
    deadline: float
    on_group: OnGroup | None = None
    future: "Future[Any]" = field(default_factory=Future)
    answered: set[int] = field(default_factory=set)  # the positions of its requests that have come back
    error: dict[str, Any] | None = None
    follows: "_Call | None" = None  # of a ping: the failed call after which it asks whether the engine lives


class EngineProcess:
    """A handle that sends calls to one engine process in order, and matches its replies by id.

    Calls to generate run side by side, and any other runs alone. If the engine dies or stays silent past its deadline,
    the handle fails every open call and kills its processes.
    """

    def __init__(self, name: str, pid: int, connection: "Connection", settings: Settings) -> None:
        self.name = name
        self.ready = False
        self.failure: str | None = None
        self.progress: dict[str, Any] = {"phase": "starting"}
        self.version: str | None = None
        self.deadline = settings.recovery_timeout
        self._settings, self._connection = settings, connection
        self._root = psutil.Process(pid)
        self._roles = {self._root: "the engine process"}
        self._final_stacks = ""
        self._last_message = time.monotonic()
        self._queue: queue.Queue[_Call] = queue.Queue()
        self._open: set[_Call] = set()  # queued, or in progress
        self._sent: dict[int, _Call] = {}  # in progress, by id
        self._lock = threading.Condition()
        self._ending = threading.Lock()
        # Sending has a thread of its own, or both sides could wait for each other on a full pipe.
        for target in (self._send_calls, self._receive, self._watch):
            threading.Thread(target=target, name=f"{name} {target.__name__}", daemon=True).start()

    @property
    def silence(self) -> float:
        """Return the seconds since the last sign of life from the engine, or since the current call was sent."""
        return time.monotonic() - self._last_message

    @property
    def unfinished(self) -> list[dict[str, Any]]:
        """Return the requests in progress whose groups have yet to come back."""
        calls = [(call.payload.get("requests", ()), call.answered) for call in list(self._sent.values())]
        return [request for requests, answered in calls for at, request in enumerate(requests) if at not in answered]

    def submit(
        self, name: str, payload: dict[str, Any], deadline: float, on_group: OnGroup | None = None
    ) -> "Future[Any]":
        """Queue a call, and return the future of its result. `deadline` bounds the engine's silence, in seconds."""
        call = _Call(name, payload, deadline, on_group)
        with self._lock:
            if self.failure or not self.ready:
                call.future.set_exception(ServerFault(self.failure or f"{self.name} is still starting"))
            else:
                self._open.add(call)
                self._queue.put(call)
        return call.future

    def stacks(self, *, doomed: bool = False) -> str:
        """Return the stack traces of the engine's processes, or those that were taken when it failed."""
        return self._final_stacks or "".join(
            f"--- {self.name}: {role} (pid {process.pid})\n{read_stacks(process.pid, doomed=doomed)}\n"
            for process, role in self._roles.items()
        )

    def stop(self) -> None:
        self._end("was stopped", quietly=True)

    def _send_calls(self) -> None:
        for call_id in itertools.count():
            call = self._next_call()
            with self._lock:
                while not self.failure and not _may_start(call, self._sent.values()):
                    self._lock.wait()
                if self.failure:
                    return
                if not self._sent:
                    about = call.follows or call
                    self._last_message, self.deadline = time.monotonic(), call.deadline
                    self.progress = {"phase": _PHASES.get(about.name, about.name)}
                self._sent[call_id] = call
            try:
                self._connection.send(_COMMAND | {"args": (call_id, call.name, call.payload)})
            except Exception as error:
                return self._lost_pipe(error)

    def _next_call(self) -> _Call:
        """Return the next queued call, or a ping once the engine has been idle for a while."""
        while True:
            try:
                return self._queue.get(timeout=_IDLE_PING)
            except queue.Empty:
                if self.failure or (self.ready and not self._sent):
                    return _Call("ping", {}, self._settings.stall_timeout)

    def _receive(self) -> None:
        try:
            greeting = self._connection.recv()
            if greeting.get("status") != "ready":
                return self._end(f"failed to start:\n{greeting.get('error')}")
            self._queue.put(_Call("identify", {}, self.deadline))
            while not self.failure:
                self._take(self._connection.recv())
        except Exception as error:
            self._lost_pipe(error)

    def _lost_pipe(self, error: Exception) -> None:
        time.sleep(0.5)  # the watcher may know which process died
        self._end(f"lost its pipe: {error!r}")

    def _take(self, message: dict[str, Any]) -> None:
        """Handle a heartbeat, a finished group or a reply. Each starts the deadline again."""
        call = self._sent.get(message["id"])
        if not (call or "progress" in message):
            return logger.warning(f"{self.name} dropped a late reply to call {message['id']}.")
        self._last_message = time.monotonic()
        if call is None or "progress" in message:
            self.progress = message["progress"] if self._sent else self.progress
        elif "group" in message and call.on_group:
            call.answered.update(message["group"])
            call.on_group(message["group"], message["version"])
        else:
            self.version, call.error = message["version"], message.get("error")
            self._conclude(message["id"], call, message.get("result"))

    def _conclude(self, call_id: int, call: _Call, result: Any) -> None:
        """Complete a call that has its reply. If its error shows that the engine has failed, end the engine."""
        first, error = call.follows or call, call.error
        is_fatal = error and (error["fatal"] or call.name in ("ping", "identify"))
        if first.error and (is_fatal or self._death()):
            # vLLM's account of a worker's death is a bare traceback, so the death goes first.
            message = first.error["message"]
            return self._end(f"{death}\n{message}" if (death := self._death()) else f"failed: {message}")
        if call.name == "identify":
            self._learn_workers(result)
            self.ready = True
        with self._lock:
            del self._sent[call_id]
            self._lock.notify()
            if self.failure:  # which every open call has been given
                return
            if error:  # a death reaches a call as any of several errors, so only a ping tells it from a refusal
                return self._queue.put(_Call("ping", {}, call.deadline, follows=call))
            self.progress = self.progress if self._sent else {"phase": "idle"}
            self._open.discard(first)
            if first.error:
                logger.error(f"{self.name}: {first.error['message']}")
                first.future.set_exception(unpack_error(first.error, self.name))
            else:
                first.future.set_result(result)

    def _learn_workers(self, pids: list[int]) -> None:
        roles = dict(self._roles)
        for process in descendants(self._root.pid):
            if process.pid in pids:
                roles[process] = f"vLLM worker {pids.index(process.pid)}"
                roles.setdefault(process.parent() or self._root, "vLLM's engine core")
        self._roles = roles

    def _watch(self) -> None:
        downloads = Downloads(self._root.pid)
        while not self.failure:
            time.sleep(0.1 if self.ready else 0.5)
            if death := self._death():
                time.sleep(0 if self.ready else 1)  # its own account of a failed start says more
                self._end(death)
            elif not self.ready and downloads.advanced():
                self._last_message = time.monotonic()
            elif self.silence > self.deadline:
                phase = self.progress["phase"]
                setting = "RECOVERY" if not self.ready else "SYNC" if phase == "sync" else "STALL"
                self._end(f"is stuck: it has not answered for {self.deadline:g} s (OMNI_GRPO_{setting}_TIMEOUT)")

    def _death(self) -> str | None:
        """Describe the innermost process that has died, whose death takes the others with it, or return None."""
        dead = next((p for p in sorted(self._roles, key=lambda p: -p.create_time()) if not is_alive(p)), None)
        return f"is dead: {self._roles[dead]} (pid {dead.pid}) has exited" if dead else None

    def _end(self, what: str, *, quietly: bool = False) -> None:
        with self._ending:
            if self.failure:
                return
            failure = f"In phase {self.progress['phase']}, {self.name} {what}"
            if not quietly:
                self._final_stacks = self.stacks(doomed=True)
                logger.error(f"{failure}\n{self._final_stacks}")
            doomed = {*descendants(self._root.pid), *self._roles}
            with self._lock:
                self.failure = failure
                self._lock.notify()
                for call in self._open:
                    call.future.set_exception(ServerFault(failure))
            kill_all(doomed)


def _may_start(call: _Call, running: Iterable[_Call]) -> bool:
    return all({call.name, other.name} <= {"generate", "abort"} for other in running)
