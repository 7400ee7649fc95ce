"""Finds and checks the vLLM engines that a run would use: a colocated one, the recipe's server, or running servers."""

import os
import socket
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from swift.template import Template

from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, OmniGRPOError, ServerFault
from swift_omni_grpo.media import active_settings
from swift_omni_grpo.media.settings import require_same
from swift_omni_grpo.rollout.connection import Connection
from swift_omni_grpo.server import from_recipe
from swift_omni_grpo.tools.doctor import arguments
from swift_omni_grpo.tools.doctor.engine import Engine, engine_of
from swift_omni_grpo.tools.doctor.findings import Check, Findings, attempt, error, note, warning
from swift_omni_grpo.tools.doctor.profile import model_of
from swift_omni_grpo.tools.doctor.run_config import RunConfig, TrainerArguments
from swift_omni_grpo.utils.ports import listen, url_of
from swift_omni_grpo.utils.recipe import Recipe
from swift_omni_grpo.utils.upstream import is_megatron

_FIRST_SYNC_PORT = 51216  # ms-swift's default
_TIMEOUT = 10
_PROFILE_TIMEOUT = 120  # at the first question, the server loads its tokenizer


class _ProfileClient(Connection):
    def profile(self, sync_port: int) -> dict[str, Any]:
        path = f"/omni/profile?sync_port={sync_port}"
        return self._request("GET", path, _PROFILE_TIMEOUT, attempt=_PROFILE_TIMEOUT).json()


def find(recipe: Recipe, run: RunConfig, template: Template | None) -> Check[tuple[list[Engine], list[str]]]:
    """Yield the servers' faults, and return the engines and the GPUs that the recipe's own server takes."""
    args = run.args
    if not run.trains:
        yield from _check_free("port", args.host if "host" in recipe.values else "127.0.0.1", args.port)
        return [engine_of(args)], []
    own = bool(run.settings.server_devices)
    if not own and args.vllm_mode != "server":
        return [engine_of(args)] * (args.use_vllm and args.vllm_mode == "colocate"), []
    addresses = from_recipe.addresses(recipe)
    sync_ports = args.vllm_server_group_port or [_FIRST_SYNC_PORT + index for index in range(len(addresses))]
    if len(sync_ports) != len(addresses):
        raise ConfigError("vllm_server_group_port must have one port for each server.")
    if wrong := [port for port in (*sync_ports, *(port for _, port in addresses)) if not 0 < port < 65536]:
        raise ConfigError(f"{wrong[0]} cannot be a server's port. Choose one from 1024 to 65535.")
    for (_, port), sync_port in zip(addresses, sync_ports, strict=True):
        if port == sync_port:
            yield error("port", f"The server's two ports are both {port}.", "Change vllm_server_group_port.")
    if own:
        values = yield from arguments.parse("swift rollout", from_recipe.server_values(recipe))
        gpus = yield from _check_own(recipe, run, dict(zip(addresses, sync_ports, strict=True)))
        return [engine_of(SimpleNamespace(**values))], gpus
    urls = args.vllm_server_base_url or [url_of(*address) for address in addresses]
    engines = []
    for url, sync_port in zip(urls, sync_ports, strict=True):
        engines += yield from _check_running(url, sync_port, run, template)
    return engines, []


def _check_own(recipe: Recipe, run: RunConfig, sync_ports: dict[tuple[str, int], int]) -> Check[list[str]]:
    """Check the server that `omni-grpo train` would start on this node, if any, and return its GPUs."""
    try:
        server = from_recipe.local_server(recipe)
    except ConfigError as problem:
        yield error("server", str(problem))
        return []
    # A server on loopback runs beside the rank that talks to it: the first, or under Megatron the last.
    node = from_recipe.whole(os.environ, "NNODES", 1) - 1 if is_megatron(run.args) else 0
    on_loopback = all(from_recipe.is_loopback(host) for host, _ in sync_ports)
    if server is None or (on_loopback and os.environ.get("NODE_RANK", "0") != str(node)):
        return []
    host, port = str(server.values["host"]), from_recipe.whole(server.values, "port", 0)
    sync_port = {port: sync for (_, port), sync in sync_ports.items()}.get(port)
    if sync_port is None:
        text = f"{from_recipe.FLAGS} moves the server to port {port}, where the trainer does not look."
        yield error("port", text, "Set vllm_server_port instead.")
    else:
        yield from _check_free("vllm_server_port", host, port)
        yield from _check_free("vllm_server_group_port", host, sync_port)
    return server.gpus or []


def _check_free(key: str, host: str, port: int) -> Findings:
    remedy = f"End the process that holds it, or choose another {key}."
    yield from attempt("port", lambda: listen(host, port, remedy).close())


def _check_running(url: str, sync_port: int, run: RunConfig, template: Template | None) -> Check[list[Engine]]:
    """Check the server at `url`, and return its engine if it answers."""
    server = _ProfileClient(url, run.settings)
    name, skipped = server.name.capitalize(), "Its ports, model, media settings and limits were not checked."
    try:
        status = server.status(_TIMEOUT)
    except DeadlineExceeded:
        yield warning("server", f"{name} does not answer. {skipped}", "Check its address, a firewall, and no_proxy.")
        return []
    except ServerFault:
        yield note("skipped", f"{name} is not up. {skipped}", "Start it, and run the doctor again.")
        return []
    except OmniGRPOError as problem:
        yield error("server", str(problem))
        return []
    except (ValueError, LookupError, TypeError):
        yield error("server", f"{name} is not a rollout server.", "Correct vllm_server_host and vllm_server_port.")
        return []
    if status["status"] == "failed":
        yield error("server", f"{name} has failed: {status['reason'].splitlines()[0]}", "Restart it.")
    elif any(engine["phase"] not in ("idle", "starting") for engine in status["engines"]):
        yield warning("server", f"{name} is at work for a trainer.", "A second one would take it over: wait for that.")
    profile = server.profile(sync_port)
    yield from _check_sync_port(urlsplit(url).hostname or "", sync_port, profile["sync_port"])
    if run.args.model_info:
        yield from _check_model(run.args, profile, server.name)
    if template and run.settings.media_check:
        ours = active_settings.current(template)
        yield from attempt("server-media", require_same, ours, profile["media"], server.name)
    return [Engine(**profile["engine"])]


def _check_sync_port(host: str, port: int, holder: str) -> Findings:
    """Check that the port for weight sync is free and can be reached.

    The server opens this port only for a trainer. Until then, a refusal shows that packets get through.
    """
    if holder == "other":
        text = f"Another program on {host} holds the port for weights, {port} (vllm_server_group_port)."
        yield error("port", text, "End the process that holds it, or choose another port.")
    elif holder == "nobody":
        try:
            socket.create_connection((host, port), _TIMEOUT).close()
        except ConnectionRefusedError:
            return
        except OSError as problem:
            text = f"The port for weights, {host}:{port} (vllm_server_group_port), cannot be reached: {problem}."
            yield warning("port", text, "Open it in the firewall, or the first sync hangs.")


def _check_model(args: TrainerArguments, profile: dict[str, Any], name: str) -> Findings:
    ours, theirs, remedy = model_of(args), profile["model"], "Start the server with the trainer's model."
    if differences := [f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if ours[key] != theirs.get(key)]:
        yield error("server-model", f"The model of {name} has {'; '.join(differences)}.", remedy)
    elif profile["name"] != args.model_suffix:
        text = f"The trainer has {args.model_suffix}, and {name} has {profile['name']}, of the same sizes."
        yield warning("server-model", text, remedy)
