"""Gives rows the form that training sees, one at a time: ms-swift's loader drops a bad row without its line."""

import functools
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from datasets import Dataset
from swift.arguments import InferArguments
from swift.dataset import AutoPreprocessor, RowPreprocessor
from swift.infer_engine import InferRequest

from swift_omni_grpo.tools.data.reader import Problem, Row


def preprocess(rows: Sequence[Row], args: InferArguments) -> tuple[list[Row], list[Problem]]:
    """Return the rows as training sees them, and the problems of those that it cannot use.

    Columns are renamed, messages are built, and a closing reference answer is taken off.
    """

    @functools.cache
    def layout(names: tuple[str, ...]) -> tuple[Any, dict[str, str]]:
        """Return the preprocessor for such rows, and the old name of each column under its new one."""
        header = RowPreprocessor.safe_rename_columns(Dataset.from_dict({name: [name] for name in names}), args.columns)
        preprocessor = AutoPreprocessor()._get_preprocessor(header)
        # ms-swift keeps `solution` under this name, since the column itself may become the response.
        kept = {"__#solution": header[0]["solution"]} if "solution" in header.features else {}
        if not args.disable_auto_column_mapping:
            header = RowPreprocessor.safe_rename_columns(header, preprocessor.columns)
        return preprocessor, header[0] | kept

    good, problems = [], []
    for row in rows:
        try:
            preprocessor, names = layout(tuple(name for name, value in row.values.items() if value is not None))
            columns = {new: [deepcopy(row.values[old])] for new, old in names.items()}
            columns = preprocessor.batched_preprocess(columns, strict=True, ignore_max_length_error=False)
        except Exception as error:  # it checks with assertions, or not at all
            problems.append(Problem(row.line, f"ms-swift cannot read it ({error!r:.300})"))
            continue
        values = {name: column[0] for name, column in columns.items() if column}
        messages = values.get("messages", [])
        if any(message["role"] == "user" for message in messages):
            InferRequest.remove_response(messages)
            good.append(Row(row.line, values, row.index))
        else:
            problems.append(Problem(row.line, "it has no message from the user"))
    return good, problems
