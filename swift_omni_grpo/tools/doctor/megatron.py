"""Imports `megatron rlhf`'s argument class without importing Megatron.

A plain import starts Megatron and needs its CUDA libraries. The flags and most of their validation need neither, in the
mode that ms-swift has for Ray's driver (`skip_megatron_init`), so those imports meet empty stand-ins.
"""

import functools
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any, List  # noqa: UP035

import swift

from swift_omni_grpo.utils.versions import installed

_STAND_INS: dict[str, Any] = {
    "megatron": SimpleNamespace(core=SimpleNamespace(__version__=installed("megatron-core") or "0.16")),
    "megatron.core": SimpleNamespace(mpu=None),
    "megatron.core.transformer.enums": SimpleNamespace(AttnBackend=None),
    "mcore_bridge.model": SimpleNamespace(get_mcore_model_type=None, get_model_meta=None),
    "swift.megatron.utils": SimpleNamespace(initialize_megatron=None),
    "swift.megatron.arguments": SimpleNamespace(__path__=[f"{swift.__path__[0]}/megatron/arguments"], __spec__=None),
}


@functools.cache
def megatron_arguments() -> type:
    before = dict(sys.modules)
    sys.modules.update(_STAND_INS)
    try:
        arguments = import_module("swift.megatron.arguments.rlhf_args").MegatronRLHFArguments
    finally:  # a user's plugin may import the real ones
        for name in [name for name in sys.modules if name in _STAND_INS or name.startswith("swift.megatron.")]:
            del sys.modules[name]
        sys.modules.update(before)
    # transformers' parser takes or refuses this union by the order in which `typing` happens to have cached it.
    for hints in (vars(cls).get("__annotations__", {}) for cls in arguments.__mro__ if "megatron" in cls.__module__):
        hints.update({name: list[str] | None for name, hint in hints.items() if hint == str | List[str] | None})  # noqa: UP006
    return arguments
