"""Derives the rollout server from a training recipe. Both sides come from one file, so their settings agree."""

import ipaddress
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import psutil

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.recipe import Recipe, as_flags, read_flags
from swift_omni_grpo.utils.secrets import redact, remember
from swift_omni_grpo.weight_sync import unmerged

DEVICES, FLAGS = "OMNI_GRPO_SERVER_DEVICES", "OMNI_GRPO_SERVER_FLAGS"
# What decides the model and the prompt. Every vllm_* key but the trainer's own goes along too.
SHARED = (
    "model", "model_type", "model_revision", "torch_dtype", "new_special_tokens", "rope_scaling", "max_model_len",
    "local_repo_path", "model_kwargs", "use_hf", "hub_token", "external_plugins", "custom_register_path",
    "template", "system", "max_pixels", "agent_template", "norm_bbox", "use_chat_template", "template_backend",
    "response_prefix", "enable_thinking", "preserve_thinking", "add_non_thinking_prefix",
)  # fmt: skip
TORCHRUN = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_DEFAULT_LORA_RANK = 16


@dataclass(frozen=True)
class Server:
    """The flags, GPUs and LoRA rank of a rollout server that a recipe describes."""

    values: dict[str, Any]  # the flags of `swift rollout`, by name
    gpus: list[str] | None  # empty on the CPU; None if the recipe does not say
    lora_rank: int | None  # of the trainer's adapter, if vLLM could serve all of it

    @property
    def flags(self) -> list[str]:
        return as_flags(self.values)

    def environ(self, shared: Mapping[str, str]) -> dict[str, str]:
        """Return the server's environment: `shared` without torchrun's variables, plus its GPUs and LoRA rank."""
        kept = {name: value for name, value in shared.items() if name not in TORCHRUN}
        kept |= {unmerged.RANK: str(self.lora_rank)} if self.lora_rank else {}
        return kept if self.gpus is None else kept | {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


def local_server(recipe: Recipe) -> Server | None:
    """Return the recipe's server whose address is on this machine, or None if there is none."""
    here = [(host, port) for host, port in addresses(recipe) if _is_local(host)]
    if len(here) > 1:
        raise ConfigError(
            f"{recipe.path} names {len(here)} servers on this machine, and one recipe can start only one. "
            f"Start each with `omni-grpo serve`, and take {DEVICES} out."
        )
    if not here:
        return None
    values = dict(zip(("host", "port"), here[0], strict=True)) | server_values(recipe)
    gpus = _gpus(recipe.environ.get(DEVICES))
    needed = whole(values, "vllm_tensor_parallel_size", 1) * whole(values, "vllm_data_parallel_size", 1)
    if gpus and len(gpus) != needed:
        raise ConfigError(
            f"{DEVICES} gives the server {len(gpus)} GPUs, but vllm_tensor_parallel_size times "
            f"vllm_data_parallel_size is {needed}. Make them equal in {recipe.path}."
        )
    return Server(values, gpus, unmerged.plain_rank(recipe.values))


def server_values(recipe: Recipe) -> dict[str, Any]:
    """Return the flags of `swift rollout` that a recipe gives its server, wherever that runs."""
    values = {name: value for name, value in recipe.values.items() if _is_for_server(name)}
    if values.get("vllm_enable_lora") and (rank := whole(recipe.values, "lora_rank", 0)) > _DEFAULT_LORA_RANK:
        values.setdefault("vllm_max_lora_rank", 1 << (rank - 1).bit_length())  # vLLM takes only some sizes
    return values | _own_flags(recipe.environ.get(FLAGS, ""))


def addresses(recipe: Recipe) -> list[tuple[str, int]]:
    """Return the (host, port) of each server that the trainer will connect to."""
    values = recipe.values
    urls, hosts = listed(values.get("vllm_server_base_url")), listed(values.get("vllm_server_host"))
    if values.get("vllm_mode") != "server" or not (urls or hosts):
        raise ConfigError(
            f"The trainer of {recipe.path} uses no server. Give it `use_vllm: true`, `vllm_mode: server` and "
            f"`vllm_server_host: 127.0.0.1`; or, to train without one, take {DEVICES} out."
        )
    try:
        if urls:
            return [(parts.hostname or "", parts.port or 80) for parts in map(urlsplit, urls)]
        return list(zip(hosts, map(int, listed(values.get("vllm_server_port", 8000))), strict=True))
    except ValueError as error:
        raise ConfigError(f"{recipe.path} must give each server a host and a port number: {error}.") from error


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def listed(value: object) -> list[str]:
    """Return a recipe's value, whether one item or a list, as a list of strings without None."""
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def whole(values: Mapping[str, Any], name: str, default: int) -> int:
    """Return a recipe's value as an integer, or raise ConfigError."""
    try:
        return int(values.get(name, default))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a whole number, not {values[name]!r}.") from error


def _is_for_server(name: str) -> bool:
    trainers = name == "vllm_mode" or name.startswith("vllm_server_")
    return name in SHARED or (name.startswith("vllm_") and not trainers)


def _is_local(host: str) -> bool:
    if is_loopback(host):
        return True
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"The server's host {host!r} has no address ({error}). Correct vllm_server_host.") from error
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return any(address in own or ipaddress.ip_address(address).is_loopback for address in found)


def _own_flags(text: str) -> dict[str, Any]:
    try:
        return read_flags(shlex.split(text))
    except (ValueError, ConfigError) as error:
        remember({FLAGS: text})
        raise ConfigError(
            f"{FLAGS} must read like a command line, such as `--max_turns 3`, not {redact(text)!r}."
        ) from error


def _gpus(text: str | None) -> list[str] | None:
    """Parse a list of GPUs. Return [] for "cpu", and None if there is no text."""
    if not text:
        return None
    if text.strip().lower() == "cpu":
        return []
    gpus = [part.strip() for part in text.strip("[]").split(",")]  # a YAML list arrives as "[0, 1]"
    if len(set(gpus)) < len(gpus) or not all(gpu.isdecimal() or gpu.startswith(("GPU-", "MIG-")) for gpu in gpus):
        raise ConfigError(f'{DEVICES} must list each GPU once, such as "0,1", or be "cpu", not {text!r}.')
    return gpus
