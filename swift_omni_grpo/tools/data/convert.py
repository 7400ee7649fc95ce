"""Streams a source's rows as ms-swift rows, for `convert`, `eval`, `filter` and the doctor."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.data.cells import seconds
from swift_omni_grpo.tools.data.files import URL, MediaFiles, UnfitSpan, frames_in, is_cut, within
from swift_omni_grpo.tools.data.layout import Layout, named
from swift_omni_grpo.tools.data.names import MEDIA, plain
from swift_omni_grpo.tools.data.paying import require_paid
from swift_omni_grpo.tools.data.reader import Problem, Row, listing
from swift_omni_grpo.tools.data.request import Request
from swift_omni_grpo.tools.data.sources import open_source
from swift_omni_grpo.tools.data.task import SPAN, SPEECH, TRANSLATION, Task
from swift_omni_grpo.utils.rows import media_of

MEDIA_COLUMNS = ("images", "videos", "audios")
# ms-swift or a reward would take a column of such a name for its own.
_TAKEN = {
    *MEDIA_COLUMNS, "image", "video", "audio", "messages", "conversation", "conversations", "system", "system_prompt",
    "solution", "problem_type", "options", "choices", "duration", "dataset", "label", "tools", "objects", "channel",
    "margin", "questions", "completion", "completions", "prompt_id", "request_id", "finish_reason", "rewards",
    "advantages", "chat_template_kwargs", "teacher_prompt", "rejected_response", "id", "recording",
}  # fmt: skip
Named = Callable[[str], Problem]  # gives the problem of the row at hand, from its cause


@dataclass
class Tally:
    """Counts problems of one kind, and keeps the first five."""

    count: int = 0
    first: list[Problem] = field(default_factory=list)

    def add(self, problem: Problem) -> None:
        self.count += 1
        self.first = [*self.first, problem][:5]

    def __str__(self) -> str:
        return listing(self.first, total=self.count)


class Conversion:
    """Reads a source as ms-swift rows, and collects what it notices in them for the warnings."""

    def __init__(self, request: Request, media_folder: Path, flags: Sequence[str] = ()) -> None:
        """Open the source.

        Embedded media and cut audio go to `media_folder`. The commands that a refusal offers end in `flags`.
        """
        self._request, self._flags = request, flags
        self._source = source = open_source(request.source, request.split, request.subset, request.columns)
        self.layout = Layout(source, request)
        root, published = Path(request.media_root or source.root), self.layout.format
        if published and (not request.media_root or (root / published.media_folder).is_dir()):
            root /= published.media_folder
        self.files = MediaFiles(root, media_folder)
        self.missing, self.lacking, self.overlong = Tally(), Tally(), Tally()
        self.has_unfit_spans = False
        self.video_forms: set[type] = set()  # str for a file, and list for frames
        self._others: dict[str, str | None] = {}  # the name under which each column is kept, if it is not used
        self._kinds: set[str] = set()
        self._reads_video_audio = False

    @property
    def rewards(self) -> str:
        """Return the names to give --reward_funcs. Call it once the rows have been read."""
        published = self.layout.format
        if published:
            return published.rewards if self._kinds <= {published.problem_kind} else "omni_auto omni_format"
        try:
            return route(*self._kinds).name if len(self._kinds) == 1 else "omni_auto"
        except DataError:  # a problem_type of the user's own
            return "YOUR_REWARD"

    @property
    def variables(self) -> tuple[str, ...]:
        """Return the environment variables to train with. Call it once the rows have been read."""
        published = self.layout.format
        return published.variables if published else ("USE_AUDIO_IN_VIDEO=true",) * self._reads_video_audio

    @property
    def unused(self) -> list[str]:
        """Return the columns that went into no prompt and no solution. Call it once the rows have been read."""
        return [column for column, kept in self._others.items() if kept]

    def warnings(self) -> Iterator[str]:
        """Yield the warnings for the user. Call it once the rows have been read."""
        if self.missing.count:
            yield (
                f"the media of {self.missing.count} of these rows are missing:\n{self.missing}\nRelative paths start "
                f"at {self.files.root.absolute()}. Change that with --media-root, or leave them out with --skip-bad."
            )
        if self.lacking.count:
            yield (
                f"{self.lacking.count} of these rows have an empty media cell:\n{self.lacking}\nFill it in. "
                "--skip-bad leaves out the rows that have no media at all."
            )
        if self.overlong.count:
            yield f"the spans of {self.overlong.count} of these rows pass their clip's end:\n{self.overlong}"
        if not (self.layout.format or self.layout.roles.has_media):
            yield "no column names audio, an image or a video. If one does, say so, as in --columns clip=audio."
        if TRANSLATION in self._kinds and not self._request.instruction:
            yield 'the prompt names no language. Name it, as in --instruction "Translate the speech into German."'

    def as_swift_reads(self) -> Iterator[Row | Problem]:
        """Return the rows as ms-swift would get them: converted, unless they are ms-swift rows already."""
        return self._each(self._as_it_is) if self.layout.is_for_swift else self.converted(for_training=False)

    def converted(self, *, strict: bool = False, for_training: bool = True) -> Iterator[Row | Problem]:
        """Yield ms-swift's rows. With `strict`, a row without its media is a Problem too.

        Only `for_training` must a transcript have words: error rates also count what is said over silence.
        """
        self.layout.settle(self.files, self._flags)
        return self._each(lambda row, problem: self._swift_row(row, problem, strict, for_training))

    def _each(self, convert: Callable[[Row, Named], dict[str, Any]]) -> Iterator[Row | Problem]:
        for index, row in enumerate(self._source.rows()):
            if isinstance(row, Row):
                problem = functools.partial(self._problem, row, index)
                try:
                    row = Row(row.line, convert(row, problem), index)
                except ValueError as error:
                    self.has_unfit_spans |= isinstance(error, UnfitSpan)
                    row = problem(_cause(error))
            yield row

    def _problem(self, row: Row, index: int, cause: str) -> Problem:
        """Return a row's problem. Where rows share a line, it names the row's number and id too."""
        if not self.layout.shares_lines:
            return Problem(row.line, cause)
        ids = [f", id {value}" for name, value in row.values.items() if plain(name) == self.layout.roles.column("id")]
        return Problem(row.line, f"row {index + 1}{''.join(ids)}: {cause}")

    def _as_it_is(self, row: Row, _: object) -> dict[str, Any]:
        """Return one of ms-swift's own rows, with its embedded media written to files."""
        values = row.values
        return values | {name: self._extracted(name, values[name]) for name in MEDIA_COLUMNS if values.get(name)}

    def _extracted(self, column: str, items: Any) -> Any:
        if isinstance(items, list):
            return [self._extracted(column, item) for item in items]
        is_embedded = isinstance(items.get("bytes") if isinstance(items, dict) else items, bytes)
        return self.files.locate(column[:-1], items) if is_embedded else items

    def _swift_row(self, row: Row, problem: Named, strict: bool, for_training: bool) -> dict[str, Any]:
        values = named(row.values)
        task = self.layout.task(values)
        if for_training or task.problem_type != SPEECH:
            if not task.solution:
                raise ValueError("its transcript is empty, so no reward can score it")
            require_paid(task.problem_type, task.solution)
        files = {
            kind: [self._located(kind, item) for item in (items if isinstance(items, list) else [items])]
            for kind, items in task.media.items()
        }
        extras: dict[str, Any] = {"options": task.options, "duration": task.duration}
        if task.span or task.duration:
            extras |= self._apply_span(task, files, values, lambda cause: self.overlong.add(problem(cause)))
        if videos := files.get("video"):
            files["video"] = [video if isinstance(video, list) else frames_in(video) or video for video in videos]
            self._reads_video_audio |= task.problem_type in (SPEECH, TRANSLATION) and "audio" not in files
        self._check_media(files, problem, strict)
        self._kinds.add(task.problem_type)
        self.video_forms.update(map(type, files.get("video", ())))
        tags, media = "", {}
        for kind, names in files.items():
            tags += f"<{kind}>" * len(names)
            media[f"{kind}s"] = names
        swift = {"messages": [{"role": "user", "content": tags + task.prompt(self._request.instruction)}], **media}
        swift |= {"solution": task.solution, "problem_type": task.problem_type}
        return swift | {name: value for name, value in extras.items() if value} | self._kept(row.values, values)

    def _located(self, kind: str, item: Any) -> str | list[str]:
        is_frames = kind == "video" and isinstance(item, list)
        return [self.files.locate("image", frame) for frame in item] if is_frames else self.files.locate(kind, item)

    def _check_media(self, files: dict[str, list[Any]], problem: Named, strict: bool) -> None:
        items = [item for items in files.values() for item in items]
        names = [name for item in items for name in (item if isinstance(item, list) else [item])]
        if absent := [name for name in names if not (name.startswith(URL) or os.path.isfile(name))]:
            if strict:
                raise ValueError(f"no file {', '.join(absent)}")
            self.missing.add(problem(f"no file {', '.join(absent)}"))
        columns = () if self.layout.format else self.layout.roles.columns
        found = (*files, "file") if files else ()
        if empty := [kind for kind in (*MEDIA, "file") if kind in columns and kind not in found]:
            if strict and not files:
                raise ValueError(f"it has no {' and no '.join(empty)}")
            self.lacking.add(problem(f"it has no {' and no '.join(empty)}"))

    def _apply_span(
        self, task: Task, files: dict[str, list[Any]], values: dict[str, Any], warn: Callable[[str], None]
    ) -> dict[str, Any]:
        """Cut audio and frames. Return the further columns: their recording, and the window of a video file."""
        window = None if task.window is None or is_cut(files["video"][0], *task.window) else task.window
        recording = None
        if task.problem_type == SPAN and task.duration:
            within("its clip", task.duration, 0, float(task.solution.rpartition(" ")[2]), warn)
        if task.span:
            for at, name in enumerate(files.get("video", ())):
                if isinstance(name, list):
                    raise UnfitSpan("its video is a list of frames, which has no times")
                frames = frames_in(name)
                fps = seconds("fps", self.layout.roles.get(values, "fps")) if frames else None
                start, end = self.files.window(name, *task.span, fps, warn)
                if fps:
                    recording, files["video"][at] = name, frames[math.floor(start * fps) : math.ceil(end * fps)]
                else:
                    window = start, end
            for at, name in enumerate(files.get("audio", ())):
                recording, files["audio"][at] = recording or name, self.files.cut(name, *task.span, warn)
        kwargs = window and dict(zip(("video_start", "video_end"), window, strict=True))
        return {"chat_template_kwargs": kwargs, "recording": recording}

    def _kept(self, given: dict[str, Any], values: dict[str, Any]) -> dict[str, str]:
        """Return the id and the other columns, as text: ms-swift's loader needs one type in each column."""
        roles = self.layout.roles
        kept = {"id": roles.get(values, "id"), "recording": roles.get(values, "recording")}
        for column, value in given.items():
            if column not in self._others:
                name = plain(column)
                is_used = name == roles.column("id") or self.layout.uses(name)
                self._others[column] = None if is_used else f"source_{column}" if name in _TAKEN else column
            if kept_as := self._others[column]:
                kept[kept_as] = value
        return {name: text for name, value in kept.items() if value is not None and (text := _as_text(value))}


def source_files(request: Request) -> Iterator[Path]:
    """Yield the files from which a request's rows are read. The source is opened when the first is asked for."""
    yield Path(request.source).expanduser()
    yield from open_source(request.source, request.split, request.subset, request.columns).files


def digest(rows: Iterable[Row]) -> str:
    """Return a checksum of the rows, which tells whether a source has changed.

    Only a media file's base name counts, since it may be extracted elsewhere.
    """
    found = hashlib.sha256()
    for row in rows:
        media = [os.path.basename(name) for name in media_of(row.values)]
        others = {name: value for name, value in row.values.items() if name not in MEDIA_COLUMNS}
        if isinstance(others.get("recording"), str):
            others["recording"] = os.path.basename(others["recording"])
        found.update(json.dumps([row.index, media, others], default=str).encode())
    return found.hexdigest()[:16]


def _as_text(value: Any) -> str:
    """Return a cell as text, without its records and embedded files."""
    if not isinstance(value, list):
        return "" if isinstance(value, dict | bytes) else str(value)
    return ", ".join(str(item) for item in value if item is not None and not isinstance(item, dict | list | bytes))


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    name = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    return f"it has no {name}" if first["type"] == "missing" else f"{name} is {first['input']!r:.60}. {first['msg']}"
