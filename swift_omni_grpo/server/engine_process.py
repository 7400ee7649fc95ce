"""Controls an engine process from the HTTP process."""

import itertools
import queue
import threading
import time
from concurrent.futures import Future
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
_PHASES = dict.fromkeys(("open_link", "open_stock_link", "begin", "bucket", "commit"), "sync") | {"ping": "idle"}


class EngineProcess:
    """A handle that sends calls to one engine process in order, and matches its replies by id.

    If the engine dies or stays silent past its deadline, the handle fails every open call and kills its processes.
    """

    def __init__(self, name: str, pid: int, connection: "Connection", settings: Settings) -> None:
        self.name = name
        self.ready = False
        self.failure: str | None = None
        self.progress: dict[str, Any] = {"phase": "starting"}
        self.version: str | None = None
        self.payload: dict[str, Any] = {}  # of the call in progress
        self.deadline = settings.recovery_timeout
        self._settings, self._connection = settings, connection
        self._root = psutil.Process(pid)
        self._roles = {self._root: "the engine process"}
        self._final_stacks = ""
        self._last_message = time.monotonic()
        self._ids = itertools.count()
        self._calls: queue.Queue[tuple[Future[Any], str, dict[str, Any], float]] = queue.Queue()
        self._open: set[Future[Any]] = set()  # queued, or in progress
        self._lock = threading.Lock()
        self._ending = threading.Lock()
        for target in (self._serve, self._watch):
            threading.Thread(target=target, name=f"{name} {target.__name__}", daemon=True).start()

    @property
    def silence(self) -> float:
        """Return the seconds since the last sign of life from the engine, or since the current call was sent."""
        return time.monotonic() - self._last_message

    def submit(self, name: str, payload: dict[str, Any], deadline: float) -> "Future[Any]":
        """Queue a call, and return the future of its result. `deadline` bounds the engine's silence, in seconds."""
        future: Future[Any] = Future()
        with self._lock:
            if self.failure or not self.ready:
                future.set_exception(ServerFault(self.failure or f"{self.name} is still starting"))
            else:
                self._open.add(future)
                self._calls.put((future, name, payload, deadline))
        return future

    def stacks(self, *, doomed: bool = False) -> str:
        """Return the stack traces of the engine's processes, or those that were taken when it failed."""
        return self._final_stacks or "".join(
            f"--- {self.name}: {role} (pid {process.pid})\n{read_stacks(process.pid, doomed=doomed)}\n"
            for process, role in self._roles.items()
        )

    def stop(self) -> None:
        self._end("was stopped", quietly=True)

    def _serve(self) -> None:
        try:
            greeting = self._connection.recv()
            if greeting.get("status") != "ready":
                self._end(f"failed to start:\n{greeting.get('error')}")
                return
            self._learn_workers(self._exchange("identify", {}, self.deadline)["result"])
            self.ready = True
            while not self.failure:
                try:
                    self._run(*self._calls.get(timeout=_IDLE_PING))
                except queue.Empty:
                    self.submit("ping", {}, self._settings.stall_timeout)
        except Exception as error:
            time.sleep(0.5)  # the watcher may know which process died
            self._end(f"lost its pipe: {error!r}")

    def _exchange(self, name: str, payload: dict[str, Any], deadline: float, phase: str = "") -> dict[str, Any]:
        """Send a call, and return its reply. Each heartbeat in between starts the deadline again."""
        call_id = next(self._ids)
        self._last_message, self.deadline, self.payload = time.monotonic(), deadline, payload
        self.progress = {"phase": phase or _PHASES.get(name, name)}
        self._connection.send({"type": "call", "method": "omni_call", "args": (call_id, name, payload)})
        while True:
            message = self._connection.recv()
            if message["id"] != call_id:
                logger.warning(f"{self.name} dropped a late reply to call {message['id']}.")
                continue
            self._last_message = time.monotonic()
            if "progress" not in message:
                self.version = message["version"]
                return message
            self.progress = message["progress"]

    def _run(self, future: "Future[Any]", name: str, payload: dict[str, Any], deadline: float) -> None:
        """Run one call and complete its future. If its error shows that the engine has failed, end the engine."""
        reply = self._exchange(name, payload, deadline)
        error = reply.get("error")
        if error and (error["fatal"] or name == "ping" or not self._survived()):
            # vLLM's account of a worker's death is a bare traceback, so the death goes first.
            self._end(f"{self._death()}\n{error['message']}" if self._death() else f"failed: {error['message']}")
        self.progress, self.payload = {"phase": "idle"}, {}
        with self._lock:
            if self.failure:  # which every open call has been given
                return
            self._open.remove(future)
            if error:
                logger.error(f"{self.name}: {error['message']}")
                future.set_exception(unpack_error(error, self.name))
            else:
                future.set_result(reply["result"])

    def _survived(self) -> bool:
        """Return whether the engine still answers a ping after a call failed.

        A death reaches a call as any of several errors, so only the engine's state tells it from a refusal.
        """
        return "error" not in self._exchange("ping", {}, self.deadline, self.progress["phase"]) and not self._death()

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
                for future in self._open:
                    future.set_exception(ServerFault(failure))
            kill_all(doomed)
