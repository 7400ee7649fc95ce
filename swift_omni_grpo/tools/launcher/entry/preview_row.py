"""`preview_row.py RECIPE ROW OUTPUT FLAGS` encodes a row as the trainer would, and stores what the processor gets."""

import pickle
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from swift.arguments import BaseArguments
from swift.dataset import load_dataset
from swift.utils import parse_args

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.server.from_recipe import SHARED
from swift_omni_grpo.tools.launcher.rank import describe
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.recipe import Recipe, as_flags
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs

_DATA = ("dataset", "columns", "custom_dataset_info")


def encode_row(recipe: Recipe, index: int) -> dict[str, Any]:
    """Return the fields of a `Preview` for the row at `index` of the recipe's data set."""
    runpy.run_path(str(PLUGIN_PATH))
    flags = as_flags({name: value for name, value in recipe.values.items() if name in (*SHARED, *_DATA)})
    args, _ = parse_args(BaseArguments, flags)
    options = args.get_dataset_kwargs() | {"remove_unused_columns": False}
    rows, _ = load_dataset(args.dataset, shuffle=False, **options)
    if not -len(rows) <= index < len(rows):
        raise ConfigError(f"There is no row {index}: the data set has {len(rows)}, counted from 0.")
    template = args.get_template()
    seen: list[Any] = []

    def encode(inputs: "StdTemplateInputs", original: Callable[..., Any] = template._encode) -> Any:
        seen.append(inputs)
        return original(inputs)

    with temporarily(template, _encode=encode):
        tokens = template.encode(rows[index])["input_ids"]
    inputs = seen[-1]  # by now it holds the decoded media in place of their names
    return {
        "prompt": template.safe_decode(tokens),
        "tokens": len(tokens),
        "images": [np.asarray(image) for image in inputs.images],
        "videos": [np.asarray(video).astype(np.uint8).transpose(0, 2, 3, 1) for video in inputs.videos],
        "sounds": [np.asarray(audio) for audio in inputs.audios],
        "rate": getattr(template, "sampling_rate", None),
    }


if __name__ == "__main__":
    try:
        encoded = encode_row(Recipe.load(sys.argv[1], sys.argv[4:]), int(sys.argv[2]))
        Path(sys.argv[3]).write_bytes(pickle.dumps(encoded))
    except Exception as error:
        notes.Notes.of_launcher().write(notes.ERROR, describe(error))
        raise
