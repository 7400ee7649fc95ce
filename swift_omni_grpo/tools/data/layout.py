"""Tells from a source's first rows how its rows are to be read."""

import itertools
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.formats import FORMATS, Format
from swift_omni_grpo.tools.data.names import CONVERSATIONS, ROLES, plain
from swift_omni_grpo.tools.data.reader import Problem, Row, listing
from swift_omni_grpo.tools.data.sources import Source
from swift_omni_grpo.tools.data.task import Task
from swift_omni_grpo.tools.data.usual import Usual

_SAMPLE = 200
_MOST_LABELS = 200  # that a prompt lists
_SWIFT_READS = {*ROLES["question"][:5], "input"}


class Layout:
    """A published format, or else columns with usual names. `columns` gives others a usual name, or a format's."""

    def __init__(self, source: Source, columns: dict[str, str], format_name: str | None = None) -> None:
        self._source, self._renamed = source, {plain(old): plain(new) for old, new in columns.items()}
        self._names: dict[str, str] = {}
        first = list(itertools.islice(source.rows(), _SAMPLE))
        if not (rows := [row for row in first if isinstance(row, Row)]):
            problems = [row for row in first if isinstance(row, Problem)]
            raise DataError(
                f"{source.name} holds no rows" + (f" that can be read:\n{listing(problems)}" if first else ".")
            )
        self.present = list(dict.fromkeys(name for row in rows for name in row.values))
        self._line, sample = rows[0].line, [self.named(row.values) for row in rows]
        fitting = ([kind for kind in FORMATS.values() if kind.fits(values)] for values in sample)
        detected = next((kinds[0] for kinds in fitting if len(kinds) == 1), None)
        self.format: type[Format] | None = FORMATS[format_name] if format_name else detected
        kinds = {self.name_of(column): kind for column, kind in source.kinds.items()}
        self._usual = Usual(sample, self._renamed.values(), kinds)

    def name_of(self, column: str) -> str:
        """A column whose name the user has given to another steps aside."""
        if column not in self._names:
            name = plain(column)
            self._names[column] = self._renamed.get(name) or (
                f"source_{name}" if name in self._renamed.values() else name
            )
        return self._names[column]

    def named(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self.name_of(column): value for column, value in values.items()}

    @property
    def has_messages(self) -> bool:
        return not self.format and any(self.name_of(column) in CONVERSATIONS for column in self.present)

    @property
    def is_for_swift(self) -> bool:
        """Whether ms-swift's own loader is the one to make prompts of these rows."""
        if self.format:
            return False
        is_ready = bool({"solution", "response"} & set(map(self.name_of, self.present))) and not self.loses_parts
        return self.has_messages or is_ready or not self._usual.is_complete

    @property
    def loses_parts(self) -> bool:
        """Whether ms-swift's loader would find no question in these rows, or miss their media."""
        columns, names = self._usual.columns, set(map(self.name_of, self.present))
        foreign = any(columns.get(kind, kind) not in (kind, f"{kind}s") for kind in ("image", "video", "audio"))
        return foreign or self._usual.has_files or not names & {*_SWIFT_READS, *CONVERSATIONS}

    @property
    def title(self) -> str:
        roles = ", ".join(f"{self._column(name)} as {role}" for role, name in self._usual.columns.items())
        return self.format.title if self.format else f"{self._source.name} ({roles})"

    @property
    def has_media(self) -> bool:
        return bool(self.format) or self._usual.has_media

    @property
    def used(self) -> set[str]:
        return set(self.format.model_fields) if self.format else self._usual.used

    def id_of(self, values: dict[str, Any]) -> Any:
        return values.get(self._usual.columns.get("id", ""))

    def settle(self, instruction: str | None) -> None:
        """Before the first `task`. Raises DataError if the rows pose none."""
        source, usual = self._source, self._usual
        if self.format:
            return
        if not usual.is_complete:
            needs = "\n".join(f"  {name}: {', '.join(kind.required())}" for name, kind in FORMATS.items())
            raise DataError(
                f"{source.name}, line {self._line}: the columns ({', '.join(self.present[:20])}) pose no task. That "
                "takes a file with a transcript, a label or a caption, or a question with an answer. Say which is "
                f"which, as in --columns clip=audio,words=transcript. A published format needs these:\n{needs}"
            )
        usual.settle(source.name, instruction)
        if usual.asks_for_label:
            column = self._column(usual.columns["label"])
            usual.labels = source.classes.get(column) or self._labels(column)
            usual.labels = usual.labels if len(usual.labels) <= _MOST_LABELS else []

    def task(self, values: dict[str, Any]) -> Task:
        """Raises ValueError for a faulty row."""
        return self.format.model_validate(values).task() if self.format else self._usual.task(values)

    def _column(self, name: str) -> str:
        return next(column for column in self.present if self.name_of(column) == name)

    def _labels(self, column: str) -> list[str]:
        """It takes a pass of its own over the rows."""
        labels: set[str] = set()
        for row in self._source.rows():
            if isinstance(row, Row) and row.values.get(column) not in (None, ""):
                labels.add(str(row.values[column]).strip())
            if len(labels) > _MOST_LABELS:
                break
        return sorted(labels)
