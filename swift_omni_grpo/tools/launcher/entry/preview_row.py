"""`preview_row.py ROW OUTPUT FLAGS` encodes a row as the trainer would, and stores what the processor gets."""

import pickle
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
from swift.arguments import BaseArguments
from swift.dataset import load_dataset
from swift.utils import parse_args

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.launcher.rank import report_error
from swift_omni_grpo.utils.upstream import PLUGIN_PATH


def encode_row(flags: list[str], index: int) -> dict[str, Any]:
    """Return the fields of a `Preview` for the row at `index` of the data set that `flags` name."""
    runpy.run_path(str(PLUGIN_PATH))
    args, _ = parse_args(BaseArguments, flags)
    options = args.get_dataset_kwargs() | {"remove_unused_columns": False}
    rows, _ = load_dataset(args.dataset, shuffle=False, **options)
    if not -len(rows) <= index < len(rows):
        raise ConfigError(f"There is no row {index}: the data set has {len(rows)}, counted from 0.")
    template = args.get_template()
    encoded = template.encode(rows[index], return_template_inputs=True)
    tokens, inputs = encoded["input_ids"], encoded["template_inputs"]  # which by now hold the decoded media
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
        Path(sys.argv[2]).write_bytes(pickle.dumps(encode_row(sys.argv[3:], int(sys.argv[1]))))
    except Exception as error:
        report_error(error)
        raise
