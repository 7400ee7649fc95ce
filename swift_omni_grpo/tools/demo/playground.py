"""Makes a miniature model and a recipe for it, to try things on in a notebook."""

from pathlib import Path
from typing import Any

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.miniature import build_miniature
from swift_omni_grpo.tools.demo.task import write_split
from swift_omni_grpo.utils.ports import free_port


def miniature_recipe(folder: str | Path, family: str = "qwen3_omni_moe") -> dict[str, Any]:
    """Write a miniature model and the demo's 64 clips to `folder`, and return a recipe that trains it on the CPU."""
    folder = Path(folder).expanduser().resolve()
    build_miniature(family, folder / "model")
    rows = write_split(folder / "data", "train", rows=64, seed=1)
    return recipes.trainer(folder / "model", family, rows, folder / "runs", free_port()) | {"add_version": True}
