"""The server's HTTP routes under /omni/, and a /health that reflects the engines. docs/server.md describes them."""

import ipaddress
import json
import secrets
import uuid
from base64 import b64decode
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.rollout.connection import PROTOCOL
from swift_omni_grpo.server.call import Call
from swift_omni_grpo.server.stock_routes import adapt_stock_routes, sync_host, worker_count
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.rows import media_of
from swift_omni_grpo.utils.versions import VERSION

if TYPE_CHECKING:
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy

    from swift_omni_grpo.server.engine_process import EngineProcess

_CALLS = ("describe", "parameter_names", "close_links", "open_link", "begin", "bucket", "commit", "generate")
_KEPT_CALLS = 4


class Routes:
    """The handlers of the plugin's routes, and the check that admits a client by its key or its address."""

    def __init__(self, deploy: "SwiftRolloutDeploy", settings: Settings) -> None:
        self._deploy, self._settings = deploy, settings
        self._boot = uuid.uuid4().hex
        self._calls: dict[str, Call] = {}

    def register(self, register_stock_routes: "Callable[[SwiftRolloutDeploy], None]") -> None:
        deploy, app = self._deploy, self._deploy.app
        if self._settings.api_key and not deploy.args.api_key:
            deploy.args.api_key = self._settings.api_key.get_secret_value()
        deploy.health, deploy._require_api_key = self.health, lambda: self.authorise
        adapt_stock_routes(deploy, self._settings)
        register_stock_routes(deploy)
        guard = [Depends(self.authorise)]
        app.get("/omni/status", dependencies=guard)(self.status)
        app.get("/omni/stacks", dependencies=guard, response_class=PlainTextResponse)(self.stacks)
        app.put("/omni/calls/{call_id}", dependencies=guard)(self.start_call)
        app.get("/omni/calls/{call_id}", dependencies=guard)(self.poll_call)
        app.delete("/omni/calls/{call_id}", dependencies=guard)(self.abort_call)
        app.exception_handler(OmniGRPOError)(lambda _, error: JSONResponse({"detail": str(error)}, 500))

    async def authorise(self, request: Request) -> None:
        if not self._admits(request):
            fault = "needs its key" if self._deploy.args.api_key else "has no key, so it answers only on loopback"
            raise HTTPException(
                401,
                f"This server {fault}. Set OMNI_GRPO_API_KEY to one value on the server and on the trainer. "
                "`swift rlhf` makes its first calls before it loads plugins, so also put the key in a netrc file: "
                "'machine HOST login omni password KEY', named by the variable NETRC.",
            )

    def _admits(self, request: Request) -> bool:
        if key := self._deploy.args.api_key:
            return secrets.compare_digest(_offered_key(request), key.encode())
        return request.client is not None and _is_loopback(request.client.host)

    async def health(self, request: Request) -> JSONResponse:
        state, reason = self._state()
        if state == "ok":
            return JSONResponse({"status": state})
        # This route needs no key, so it gives at most the first line, and keeps tracebacks to /omni/status.
        reason = reason.partition("\n")[0] if self._admits(request) else "The server's log gives the reason."
        return JSONResponse({"status": state, "reason": reason}, 503)

    async def status(self) -> dict[str, Any]:
        state, reason = self._state()
        return {
            "protocol": PROTOCOL,
            "plugin": VERSION,
            "boot": self._boot,
            "status": state,
            "reason": reason,
            "workers": worker_count(self._deploy.args),
            **await self._deploy.get_engine_type(),
            "engines": [_engine_status(engine) for engine in self._deploy.engines],
        }

    def stacks(self) -> str:
        return "".join(engine.stacks() for engine in self._deploy.engines)

    async def start_call(self, call_id: str, request: Request, wait: float = 0) -> Response:
        """Start a call, and poll it once.

        A repeated id starts nothing new, so a client may retry when it does not know whether its request arrived.
        """
        body = await request.json()
        if body.get("name") not in _CALLS:
            raise HTTPException(422, f"Unknown call {body.get('name')!r}; this server has {', '.join(_CALLS)}.")
        if call_id not in self._calls:
            payload = body.get("payload", {})
            if body["name"] == "open_link":
                payload["host"] = sync_host(self._deploy.args, payload["host"], request)
            self._calls[call_id] = Call(
                call_id, body["name"], payload, body.get("deadlines", {}), self._deploy.engines, self._settings
            )
            for old in [key for key, call in self._calls.items() if call.has_ended][:-_KEPT_CALLS]:
                del self._calls[old]
        return await self.poll_call(call_id, wait)

    async def poll_call(self, call_id: str, wait: float = 0, after: int = 0) -> Response:
        """Return a call's state, with its finished groups but the first `after`. Wait up to `wait` seconds for news."""
        reply = await run_in_threadpool(self._call(call_id).poll, wait, after)
        return Response(json.dumps(reply), media_type="application/json")  # JSONResponse refuses a NaN log-prob

    async def abort_call(self, call_id: str, request: int | None = None) -> None:
        """Abort the group of the request at this position in a call to generate, or all its groups."""
        self._call(call_id).abort(request)

    def _call(self, call_id: str) -> Call:
        if call_id not in self._calls:
            raise HTTPException(410, "The server does not know this call: it has been restarted.")
        return self._calls[call_id]

    def _state(self) -> tuple[str, str]:
        engines = self._deploy.engines
        if failure := next((engine.failure for engine in engines if engine.failure), None):
            return "failed", failure
        return ("ok", "") if all(engine.ready for engine in engines) else ("starting", "The engine is loading.")


def _engine_status(engine: "EngineProcess") -> dict[str, Any]:
    return {
        "phase": engine.progress["phase"],
        "weight_version": engine.version,
        "tokens": engine.progress.get("tokens", 0),
        "unfinished": [{"id": request.get("uuid"), "media": media_of(request)} for request in engine.unfinished],
    }


def _is_loopback(client: str) -> bool:
    try:
        return ipaddress.ip_address(client.removeprefix("::ffff:")).is_loopback
    except ValueError:  # a proxy may name its client in any way
        return False


def _offered_key(request: Request) -> bytes:
    """Return the request's bearer token or Basic password.

    A Basic password is the only credential that ms-swift's own client can be made to send.
    """
    scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
    if scheme != "Basic":
        return credential.encode()
    try:
        return b64decode(credential).partition(b":")[2]
    except ValueError:
        return b""
