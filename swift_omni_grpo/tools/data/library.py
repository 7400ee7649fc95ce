"""Streams Hub data sets, Parquet, Arrow and WebDataset shards through the `datasets` library, decoding nothing."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.names import KINDS
from swift_omni_grpo.tools.data.reader import Row

_BATCH = 64  # rows of a Parquet file at a time. Each may hold a clip


@dataclass
class Stream:
    """One split of a data set that the `datasets` library streams."""

    name: str
    dataset: Any
    files: list[Path]  # of every split
    kinds: dict[str, str] = field(default_factory=dict)  # of the columns whose features are media
    classes: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def open(cls, title: str, path: str, split: str | None, **options: object) -> "Stream":
        """Open a split for streaming. `path` and `options` are those of `load_dataset`."""
        datasets.disable_progress_bars()
        try:
            builder = datasets.load_dataset_builder(path, **options)
            if hasattr(builder.config, "batch_size"):
                builder.config.batch_size = _BATCH
            splits = builder.as_streaming_dataset()
        except Exception as error:  # its own, Arrow's, the Hub's or tar's
            where = " is no file here, and from the Hub it" if path == title and not os.path.exists(path) else ""
            raise DataError(f"{title}{where} cannot be read: {error}") from error
        if split not in splits and (split or len(splits) > 1):
            raise DataError(f"{title} has the splits {', '.join(splits)}. Choose one with --split.")
        files = [Path(name) for names in (builder.config.data_files or {}).values() for name in names]
        stream = cls(title, splits[split or next(iter(splits))], files)
        for column, feature in (stream.dataset.features or {}).items():
            item = getattr(feature, "feature", feature)  # of a list
            if (kind := type(item).__name__.lower()) in KINDS.values():
                stream.kinds[column] = kind
            elif isinstance(feature, datasets.ClassLabel):
                stream.classes[column] = feature.names
        stream.dataset.info.features = None  # even to pass audio on undecoded, it would want torchcodec
        return stream

    def rows(self) -> Iterator[Row]:
        number = 0
        try:
            for number, values in enumerate(self.dataset, 1):
                yield Row(number, self._plain(values))
        except Exception as error:
            raise DataError(f"{self.name} cannot be read after row {number}: {error}") from error

    def _plain(self, values: dict[str, Any]) -> dict[str, Any]:
        for column, names in self.classes.items():
            if isinstance(index := values.get(column), int):
                values[column] = names[index] if index >= 0 else None
        if values.pop("__url__", None) and isinstance(values.get("json"), dict):  # a WebDataset's own columns
            return values.pop("json") | values
        return values
