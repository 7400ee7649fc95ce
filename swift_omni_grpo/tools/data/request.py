"""Holds what the user asked to convert, and builds the command line that asks for it."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from swift_omni_grpo.tools.data.names import snake_case


@dataclass(frozen=True)
class Request:
    """What to read, and how. It is plain data, which a result of `eval` keeps."""

    source: str
    split: str | None = None
    subset: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    media_root: str | None = None
    format: str | None = None
    instruction: str | None = None
    task: str | None = None

    def giving(self, columns: Mapping[str, str]) -> "Request":
        """Return this request with these roles too."""
        kept = {column: role for column, role in self.columns.items() if snake_case(column) not in columns}
        return replace(self, columns=kept | dict(columns))

    def command(self, flags: Sequence[str] = ()) -> str:
        """Return the `convert` command for this request, quoted for a shell."""
        columns = ",".join(f"{column}={role}" for column, role in self.columns.items())
        if any(re.search("[,={]", column) for column in self.columns):
            columns = json.dumps(self.columns, ensure_ascii=False)
        options = {"task": self.task} | asdict(self) | {"source": None, "columns": columns or None}
        given = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value is not None}
        source = f"./{self.source}" if self.source.startswith("-") else self.source
        return shlex.join(["omni-grpo", "convert", source, *itertools.chain(*given.items()), *flags])
