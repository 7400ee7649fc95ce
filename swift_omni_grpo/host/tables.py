"""Mends how ms-swift's loader reads solutions that look like numbers."""

import functools
from typing import Any
from unittest import mock

from swift_omni_grpo.utils.host import patch, seam, wrap


@patch
def solutions_as_typed() -> None:
    """ms-swift 4.6 lets pandas make 7.0 of a CSV file's `007`, and puts a number where its templates need text."""
    loader = seam("swift.dataset.loader")

    @wrap("swift.dataset.loader:DatasetLoader._load_dataset_path")
    def _load(original: Any, self: Any, dataset_path: str, *args: Any, **kwargs: Any) -> Any:
        if not dataset_path.endswith(".csv"):
            return original(self, dataset_path, *args, **kwargs)
        names = ["solution", *(old for old, new in (self.columns or {}).items() if new == "solution")]
        read = functools.partial(loader.hf_load_dataset, converters=dict.fromkeys(names, str))
        with mock.patch.object(loader, "hf_load_dataset", read):
            return original(self, dataset_path, *args, **kwargs)

    @wrap("swift.dataset.preprocessor.core:history_to_messages")
    def _messages(original: Any, *args: Any, **kwargs: Any) -> Any:
        messages = original(*args, **kwargs)
        return [m | {"content": str(m["content"])} if isinstance(m["content"], int | float) else m for m in messages]
