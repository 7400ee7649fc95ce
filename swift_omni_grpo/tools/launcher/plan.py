"""Decides what runs on this machine, and on which devices. It starts nothing."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.server import from_recipe
from swift_omni_grpo.server.from_recipe import DEVICES, listed, whole
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor.spelling import command_of
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.recipe import Recipe, as_flags
from swift_omni_grpo.utils.upstream import PLUGIN_PATH
from swift_omni_grpo.utils.versions import INSTALL_MEGATRON

ENTRY = Path(__file__).with_name("entry")
_SUPERVISED_START = 7 * 86400  # the supervisor bounds it, and does not count a download
OMNI_GRPO = [sys.executable, "-m", "swift_omni_grpo"]


@dataclass(frozen=True)
class Command:
    """A child process's command line and environment."""

    words: list[str]
    environ: dict[str, str]


@dataclass(frozen=True)
class LaunchPlan:
    """The commands that `omni-grpo train` runs on this machine."""

    doctor: Command
    trainer: Command
    settings: Settings
    server: Command | None = None
    address: tuple[str, int] | None = None  # on which that server listens


def plan(recipe: Recipe, plugins: Sequence[Path] = ()) -> LaunchPlan:
    """Return the commands that run `recipe` here.

    `plugins` are for the trainer alone, and load after the recipe's own.
    """
    environ = recipe.environ
    if "rlhf_type" not in recipe.values:
        raise ConfigError(f"{recipe.path} is no training recipe: it lacks `rlhf_type: grpo`.")
    if "TORCHELASTIC_RUN_ID" in environ:
        raise ConfigError("Run `omni-grpo train` once on each node, not under torchrun: NPROC_PER_NODE sets the ranks.")
    settings = _settings(environ)
    program = _program(recipe)
    files = [PLUGIN_PATH, *listed(recipe.values.get("external_plugins")), *plugins]
    added: dict[str, object] = {"external_plugins": list(dict.fromkeys(map(str, files)))}
    server, serve, address = None, None, None
    if settings.server_devices:
        server = _server_of_this_node(recipe, program)
        if "vllm_server_timeout" not in recipe.values:  # ms-swift's four minutes are too few for a large model
            added["vllm_server_timeout"] = _SUPERVISED_START if server else settings.recovery_timeout
    if server:
        address = str(server.values["host"]), whole(server.values, "port", 0)
        serve = Command([*OMNI_GRPO, "serve", *server.flags], server.environ(environ))
        environ = environ | _trainer_devices(server.gpus or [], environ) | _no_proxy(recipe, environ)
    arguments = [str(recipe.path), *recipe.flags, *as_flags(added)]
    if program == "megatron" and "NNODES" not in environ:  # it joins a process group even alone
        environ = {"NPROC_PER_NODE": "1"} | environ
    entry = "ranks.py" if "NPROC_PER_NODE" in environ or "NNODES" in environ else f"{program}_rlhf.py"
    trainer = [sys.executable, str(ENTRY / entry), *([program] if entry == "ranks.py" else []), *arguments]
    # A sample of the rows: decoding a large set whole could take hours before every run.
    doctor = Command([*OMNI_GRPO, "doctor", *arguments, "--rows", "1000"], environ)
    return LaunchPlan(doctor, Command(trainer, environ), settings, serve, address)


def _settings(environ: dict[str, str]) -> Settings:
    """Return the settings that a process with these variables would read."""
    try:
        with environment(environ):
            return Settings.load()
    except (ValueError, OSError) as error:
        raise ConfigError(f"The recipe's ENV cannot be set: {error}. Write each variable as `NAME: value`.") from error


def _program(recipe: Recipe) -> str:
    """Return the program that a recipe is for, "swift" or "megatron"."""
    if command_of(recipe) != "megatron rlhf":
        return "swift"
    if missing := [name for name in ("megatron", "mcore_bridge") if importlib.util.find_spec(name) is None]:
        raise UpstreamError(
            f"{recipe.path} is a recipe for `megatron rlhf`, but {' and '.join(missing)} cannot be imported. "
            + INSTALL_MEGATRON
        )
    return "megatron"


def _server_of_this_node(recipe: Recipe, program: str) -> from_recipe.Server | None:
    """Return the server that this node must start, if any.

    Every node has a loopback address, but only one rank talks to the server: the first, or under Megatron the last.
    """
    client_node = whole(recipe.environ, "NNODES", 1) - 1 if program == "megatron" else 0
    on_loopback = all(from_recipe.is_loopback(host) for host, _ in from_recipe.addresses(recipe))
    if on_loopback and whole(recipe.environ, "NODE_RANK", 0) != client_node:
        return None
    return from_recipe.local_server(recipe)


def _trainer_devices(taken: list[str], environ: dict[str, str]) -> dict[str, str]:
    """Return the variables that give the trainer the GPUs that the server has not `taken`."""
    if not taken:
        return {}
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    gpus = _all_gpus() if visible is None else [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
    if visible is None and (absent := [gpu for gpu in taken if gpu not in gpus]):
        raise ConfigError(f"{DEVICES} names GPU {absent[0]}, but this machine has {', '.join(gpus) or 'none'}.")
    if len({gpu.isdecimal() for gpu in (*gpus, *taken)}) > 1:
        raise ConfigError(f"{DEVICES} and CUDA_VISIBLE_DEVICES must name GPUs alike: both by number, or both by UUID.")
    left = [gpu for gpu in gpus if gpu not in taken]
    one_each = environ.get("NPROC_PER_NODE", "gpu") in ("gpu", "auto")  # torchrun's words for it
    ranks = max(len(left), 1) if one_each else whole(environ, "NPROC_PER_NODE", 1)
    if ranks > len(left):
        raise ConfigError(
            f"The trainer needs {ranks} of this machine's GPUs, but the server ({DEVICES}={','.join(taken)}) leaves "
            f"it {len(left)}. Lower NPROC_PER_NODE, or give the server fewer. On a node that only serves, run "
            "`omni-grpo serve` with this recipe."
        )
    # ms-swift would spread a rank over any spare GPUs, which it cannot do together with vLLM.
    return {"CUDA_VISIBLE_DEVICES": ",".join(left[:ranks]), "NPROC_PER_NODE": str(ranks)}


def _all_gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError) as error:
        raise ConfigError(
            f"{DEVICES} names GPUs, but nvidia-smi cannot list this machine's ({error}). "
            f"List them in CUDA_VISIBLE_DEVICES; or, without any, set {DEVICES}=cpu."
        ) from error


def _no_proxy(recipe: Recipe, environ: dict[str, str]) -> dict[str, str]:
    """Return `no_proxy` with the servers' hosts added, since a proxy for downloads cannot reach a local server."""
    hosts = [environ.get("no_proxy") or environ.get("NO_PROXY"), *(host for host, _ in from_recipe.addresses(recipe))]
    return {"no_proxy": ",".join(dict.fromkeys(filter(None, hosts)))}
