"""Lets one run train on files whose columns have different types. Each is still read by ms-swift's own loader."""

import pickle

from datasets import Dataset
from swift.dataset.loader import DatasetLoader


def concatenated(parts):
    rows = [row for part in parts for row in part]
    names = {name for row in rows for name in row}

    def unpack(batch):
        return {name: [pickle.loads(row).get(name) for row in batch["messages"]] for name in names}

    return Dataset.from_dict({"messages": list(map(pickle.dumps, rows))}).with_transform(unpack) if rows else None


DatasetLoader.concat_datasets = staticmethod(concatenated)
