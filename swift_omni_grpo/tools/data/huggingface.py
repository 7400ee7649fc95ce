"""Streams Hub data sets, Parquet, Arrow and WebDataset shards through the `datasets` library, decoding nothing."""

import os
from collections.abc import Iterator
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.names import MEDIA
from swift_omni_grpo.tools.data.reader import Row, Source, Values

_BATCH = 64  # rows of a Parquet file at a time. Each may hold a clip


def streamed(title: str, path: str, root: Path, split: str | None, **options: object) -> Source:
    """Open one split for streaming. `path` and `options` are those of `load_dataset`."""
    import datasets  # its import takes seconds

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(path, **options)
        splits = builder.as_streaming_dataset()
    except Exception as error:  # its own, Arrow's, the Hub's or tar's
        where = " is no file here, and from the Hub it" if path == title and not os.path.exists(path) else ""
        raise DataError(f"{title}{where} cannot be read: {error}") from error
    if split not in splits and (split or len(splits) > 1):
        raise DataError(f"{title} has the splits {', '.join(splits)}. Choose one with --split.")
    split = split or next(iter(splits))
    dataset, kinds, classes = splits[split], {}, {}
    for column, feature in (dataset.features or {}).items():
        item = getattr(feature, "feature", feature)  # of a list
        if (kind := type(item).__name__.lower()) in MEDIA:
            kinds[column] = kind
        elif isinstance(feature, datasets.ClassLabel):
            classes[column] = feature.names
    dataset.info.features = None  # even to pass audio on undecoded, it would want torchcodec

    def rows() -> Iterator[Row]:
        number = 0
        records = _parquet_rows(builder.config.data_files[split]) if builder.name == "parquet" else dataset
        try:
            for number, values in enumerate(records, 1):
                for column, names in classes.items():
                    if isinstance(index := values.get(column), int):
                        values[column] = names[index] if index >= 0 else None
                has_columns = values.pop("__url__", None) and isinstance(values.get("json"), dict)  # a WebDataset
                yield Row(number, values.pop("json") | values if has_columns else values)
        except Exception as error:
            raise DataError(f"{title} cannot be read after row {number}: {error}") from error

    files = [Path(name) for names in (builder.config.data_files or {}).values() for name in names]  # of every split
    return Source(title, root, rows, files, kinds, classes)


def _parquet_rows(files: list[str]) -> Iterator[Values]:
    """Yield the rows of Parquet files. The scanner that `datasets` uses reads further ahead the larger a file is."""
    from datasets.utils.file_utils import xopen
    from pyarrow.parquet import ParquetFile

    for name in files:
        with xopen(name, "rb") as file:
            table = ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            for group in range(table.num_row_groups):  # a batch that spans groups of videos could pass Arrow's 2 GB
                for batch in table.iter_batches(_BATCH, [group]):
                    yield from batch.to_pylist()
