"""`megatron rlhf`'s argument class, without Megatron.

Importing it starts Megatron and needs its CUDA libraries. Its flags and most of its validation need neither, so the
installed source is run without those imports, in the mode that ms-swift has for Ray's driver (`skip_megatron_init`).
"""

import ast
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import List  # noqa: UP035

from swift_omni_grpo.utils.host import seam

_FILES = ("megatron_args", "megatron_base_args", "sft_args", "rlhf_args")  # each builds on those before it
_TEXT_OR_LIST = str | List[str] | None  # noqa: UP006


@functools.cache
def megatron_arguments() -> type:
    folder = Path(seam("swift:__path__")[0], "megatron", "arguments")
    module = sys.modules[f"{__name__}_arguments"] = ModuleType(f"{__name__}_arguments")
    for name in _FILES:
        path = folder / f"{name}.py"
        tree = ast.parse(path.read_bytes())
        tree.body = [statement for statement in tree.body if not _needs_megatron(statement)]
        exec(compile(tree, path, "exec"), vars(module))
    # transformers' parser takes or refuses this union by the order in which `typing` happens to have cached it.
    hints = module.MegatronArguments.__annotations__
    hints.update({name: list[str] | None for name, hint in hints.items() if hint == _TEXT_OR_LIST})
    return module.MegatronRLHFArguments


def _needs_megatron(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return False
    return any(mark in ast.unparse(statement) for mark in ("megatron", "mcore", "from ."))
