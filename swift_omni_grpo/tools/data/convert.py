"""Streams a source's rows as ms-swift rows, for `convert`, `eval`, `filter` and the doctor."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.data.files import URL, MediaFiles, is_cut, length_of, within
from swift_omni_grpo.tools.data.layout import Layout
from swift_omni_grpo.tools.data.names import ROLES, plain
from swift_omni_grpo.tools.data.reader import Problem, Row, listing
from swift_omni_grpo.tools.data.sources import open_source
from swift_omni_grpo.tools.data.task import SPAN, SPEECH, Task
from swift_omni_grpo.utils.rows import media_of

MEDIA_COLUMNS = ("images", "videos", "audios")
# ms-swift or a reward would take a column of such a name for its own.
_TAKEN = {
    *MEDIA_COLUMNS, "image", "video", "audio", "messages", "conversation", "conversations", "system", "system_prompt",
    "solution", "problem_type", "options", "choices", "duration", "dataset", "label", "tools", "objects", "channel",
    "margin", "questions", "completion", "completions", "prompt_id", "request_id", "finish_reason", "rewards",
    "advantages", "chat_template_kwargs", "teacher_prompt", "rejected_response", "id",
}  # fmt: skip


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


@dataclass
class Tally:
    """Counts all, and keeps the first."""

    count: int = 0
    first: list[Problem] = field(default_factory=list)

    def add(self, problem: Problem) -> None:
        self.count += 1
        self.first = [*self.first, problem][:5]

    def __str__(self) -> str:
        return listing(self.first, total=self.count)


class Conversion:
    def __init__(self, request: Request, media_folder: Path) -> None:
        """Embedded media and spans of sounds are written to `media_folder`."""
        self._request = request
        self._source = source = open_source(request.source, request.split, request.subset, request.columns)
        self.layout = Layout(source, request.columns, request.format)
        root, inner = (
            Path(request.media_root or source.root),
            self.layout.format.media_folder if self.layout.format else "",
        )
        self.files = MediaFiles(
            root if request.media_root and not (root / inner).is_dir() else root / inner, media_folder
        )
        self.missing, self.silent, self.overlong = Tally(), Tally(), Tally()
        self._kinds: set[str] = set()
        self._hears_videos = False

    @property
    def rewards(self) -> str:
        """For --reward_funcs, once the rows have been read."""
        published = self.layout.format
        if published:
            return published.rewards if self._kinds <= {published.problem_kind} else "omni_auto omni_format"
        try:
            return route(*self._kinds).name if len(self._kinds) == 1 else "omni_auto"
        except DataError:  # a problem_type of the user's own
            return "YOUR_REWARD"

    @property
    def variables(self) -> tuple[str, ...]:
        return self.layout.format.variables if self.layout.format else ("USE_AUDIO_IN_VIDEO=true",) * self._hears_videos

    def warnings(self) -> Iterator[str]:
        """Once the rows have been read."""
        if self.missing.count:
            yield (
                f"the media of {self.missing.count} of these rows are missing:\n{self.missing}\nRelative paths start "
                f"at {self.files.root.absolute()}. Change that with --media-root, or leave them out with --skip-bad."
            )
        if self.silent.count:
            yield (
                f"{self.silent.count} of these rows have no words:\n{self.silent}\n`omni-grpo eval` counts them in its "
                "error rates, but no reward can score them. For training, leave them out with --skip-bad."
            )
        if self.overlong.count:
            yield f"the spans of {self.overlong.count} of these rows pass their clip's end:\n{self.overlong}"
        if not self.layout.has_media:
            yield "no column names a sound, a picture or a video. If one does, say so, as in --columns clip=audio."

    def as_swift_reads(self) -> Iterator[Row | Problem]:
        """Converted, unless they are ms-swift rows already."""
        if not self.layout.is_for_swift:
            return self.converted()
        return self._each(
            lambda row: (
                row.values
                | {name: self._extracted(name, row.values[name]) for name in MEDIA_COLUMNS if row.values.get(name)}
            )
        )

    def converted(self, *, strict: bool = False) -> Iterator[Row | Problem]:
        """With `strict`, a row that lacks its media or its transcript's words is a Problem too."""
        self.layout.settle(self._request.instruction)
        return self._each(lambda row: self._swift_row(row, strict))

    def _each(self, convert: Callable[[Row], dict[str, Any]]) -> Iterator[Row | Problem]:
        for index, row in enumerate(self._source.rows()):
            try:
                result = row if isinstance(row, Problem) else Row(row.line, convert(row), index)
            except ValueError as error:
                result = Problem(row.line, _cause(error))
            yield result

    def _extracted(self, column: str, items: Any) -> Any:
        if isinstance(items, list):
            return [self._extracted(column, item) for item in items]
        is_embedded = isinstance(items.get("bytes") if isinstance(items, dict) else items, bytes)
        return self.files.locate(column[:-1], items) if is_embedded else items

    def _swift_row(self, row: Row, strict: bool) -> dict[str, Any]:
        values = self.layout.named(row.values)
        task, instruction = self.layout.task(values), self._request.instruction
        files = {
            kind: [self.files.locate(kind, item) for item in (items if isinstance(items, list) else [items])]
            for kind, items in task.media.items()
        }
        window = self._apply_span(task, files, lambda cause: self.overlong.add(Problem(row.line, cause)))
        absent = [
            name for names in files.values() for name in names if not (name.startswith(URL) or os.path.isfile(name))
        ]
        flaws = (
            (self.missing, absent and f"no file {', '.join(absent)}"),
            (self.silent, not task.solution and "its transcript is empty"),
        )
        for tally, cause in flaws:
            if cause and strict:
                raise ValueError(cause)
            if cause:
                tally.add(Problem(row.line, cause))
        self._kinds.add(task.problem_type)
        self._hears_videos |= task.problem_type == SPEECH and "audio" not in files
        lines = [task.question, *task.options, task.instruction if instruction is None else instruction]
        prompt = "".join(f"<{kind}>" * len(names) for kind, names in files.items()) + "\n".join(filter(None, lines))
        swift: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]}
        swift |= {f"{kind}s": names for kind, names in files.items()} | {
            "solution": task.solution,
            "problem_type": task.problem_type,
        }
        extras = {"options": task.options, "duration": task.duration, "chat_template_kwargs": window}
        return swift | {name: value for name, value in extras.items() if value} | self._kept(row.values, values)

    def _apply_span(self, task: Task, files: dict[Any, list[str]], warn: Callable[[str], None]) -> dict[str, float]:
        """Cuts a sound. Returns a video's window, which ms-swift can take as it is."""
        window = None if task.window is None or is_cut(files["video"][0], *task.window) else task.window
        if task.problem_type == SPAN and task.duration:
            within("its clip", task.duration, 0, float(task.solution.rpartition(" ")[2]), warn)
        if task.span:
            files |= (
                {"audio": [self.files.cut(name, *task.span, warn) for name in files["audio"]]}
                if "audio" in files
                else {}
            )
            for name in files.get("video", ()):
                window = within(name, length_of(name), *task.span, warn)
        return dict(zip(("video_start", "video_end"), window, strict=True)) if window else {}

    def _kept(self, given: dict[str, Any], named: dict[str, Any]) -> dict[str, str]:
        """The id and the other columns, as text: ms-swift's loader needs one type in each column."""
        layout, kept = self.layout, {"id": self.layout.id_of(named)}
        used = layout.used | {next((name for name in ROLES["id"] if name in named), "")}
        for column, value in given.items():
            if layout.name_of(column) not in used:
                kept[f"source_{column}" if plain(column) in _TAKEN else column] = value
        return {name: text for name, value in kept.items() if (text := _as_text(value))}


def source_files(request: Request) -> Iterator[Path]:
    """Yield the files from which a request's rows are read. The source is opened when the first is asked for."""
    yield Path(request.source).expanduser()
    yield from open_source(request.source, request.split, request.subset, request.columns).files


def digest(rows: Iterable[Row]) -> str:
    """Tells whether a source still has the same rows. Of a file only the name counts: it may be extracted elsewhere."""
    found = hashlib.sha256()
    for row in rows:
        media = [os.path.basename(name) for name in media_of(row.values)]
        others = {name: value for name, value in row.values.items() if name not in MEDIA_COLUMNS}
        found.update(json.dumps([row.index, media, others], default=str).encode())
    return found.hexdigest()[:16]


def _as_text(value: Any) -> str:
    """Empty for records and embedded files."""
    items = value if isinstance(value, list) else [value]
    return ", ".join(str(item) for item in items if item is not None and not isinstance(item, dict | list | bytes))


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    name = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    return f"it has no {name}" if first["type"] == "missing" else f"{name} is {first['input']!r:.60}. {first['msg']}"
