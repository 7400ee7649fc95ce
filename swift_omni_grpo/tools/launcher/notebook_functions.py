"""Passes rewards and tools that were defined in this process, such as in a notebook, to the trainer's process."""

import sys
from pathlib import Path

import cloudpickle

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.rewards import registry
from swift_omni_grpo.tool_use import registry as tool_registry

# Built in, or from a file in --external_plugins: the trainer loads those itself, as they are now.
_NOT_CARRIED = ("swift_omni_grpo.", "_swift_external_")
_PLUGIN = '''"""Written by swift_omni_grpo.train(): the rewards and tools that its caller had defined."""

import pickle
import sys

import swift_omni_grpo

sys.path += [folder for folder in {path!r} if folder not in sys.path]
for (kind, name), function in {functions!r}.items():
    getattr(swift_omni_grpo, kind)(name=name)(pickle.loads(function))
'''


def write_plugin(names: list[str], folder: Path) -> list[Path]:
    """Write a plugin file with the newest definition of each tool and named reward that the trainer cannot load itself.

    The result holds that file's path, or is empty if none needs it.
    """
    functions = {("reward", name): registry.lookup(name).function for name in names if name in registry.names()}
    functions |= {("tool", name): tool.function for name, tool in tool_registry.registered.items()}
    pickled = {}
    for (kind, name), function in functions.items():
        if not (function.__module__ or "").startswith(_NOT_CARRIED):
            try:
                pickled[kind, name] = cloudpickle.dumps(function)
            except Exception as error:  # pickling runs the objects' own code, which may raise anything
                raise ConfigError(
                    f"The {kind} {name} cannot be sent to the trainer's process: {error}. Create locks, connections "
                    "and open files inside the function, or move it to a file in external_plugins."
                ) from error
    if not pickled:
        return []
    path = folder / "session_rewards.py"
    path.write_text(_PLUGIN.format(path=[str(entry) for entry in sys.path], functions=pickled), encoding="utf-8")
    return [path]
