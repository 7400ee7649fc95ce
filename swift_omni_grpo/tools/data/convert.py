"""Streams a source's rows as ms-swift rows, for `convert`, `eval`, `filter` and the doctor."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.data.cells import seconds
from swift_omni_grpo.tools.data.files import URL, MediaFiles, SpanError, Warn, frames_in, is_cut, length_of, within
from swift_omni_grpo.tools.data.layout import Layout, distinctly_named, in_snake_case
from swift_omni_grpo.tools.data.names import CONVERSATIONS, MEDIA, snake_case
from swift_omni_grpo.tools.data.reader import Problem, Row, Tally, Values
from swift_omni_grpo.tools.data.request import Request
from swift_omni_grpo.tools.data.solutions import require_rewarded
from swift_omni_grpo.tools.data.sources import open_source, source_files
from swift_omni_grpo.tools.data.task import SPEECH, TRANSLATION, Media, Task
from swift_omni_grpo.utils.rows import media_of

__all__ = ["MEDIA_COLUMNS", "Conversion", "Request", "digest", "source_files"]
MEDIA_COLUMNS = ("images", "videos", "audios")
# ms-swift or a reward would take a column of such a name for its own.
_RESERVED = {
    *MEDIA_COLUMNS, *MEDIA, *CONVERSATIONS, "system", "system_prompt",
    "solution", "problem_type", "options", "choices", "duration", "dataset", "label", "tools", "objects", "channel",
    "margin", "questions", "completion", "completions", "prompt_id", "request_id", "finish_reason", "rewards",
    "advantages", "chat_template_kwargs", "teacher_prompt", "rejected_response", "id", "recording",
}  # fmt: skip


class Conversion:
    """Reads a source as ms-swift rows. Its attributes, `rewards` and `warnings` tell of the rows read so far."""

    def __init__(self, request: Request, media_folder: Path) -> None:
        """Open the source. Embedded media and cut audio go to `media_folder`."""
        self._request, self._source = request, open_source(request)
        self.layout = Layout(self._source, request)
        root, published = Path(request.media_root or self._source.root), self.layout.format
        if published and (not request.media_root or (root / published.media_folder).is_dir()):
            root /= published.media_folder
        self.files = MediaFiles(root, media_folder)
        self.variables = set(published.variables if published else ())  # to train with
        self.missing, self.lacking, self.overlong = Tally(), Tally(), Tally()
        self.has_span_errors = False
        self.kept_as: dict[str, str | None] = {}  # each column's name in the output; None if the task or the id has it
        self._problem_types: set[str] = set()

    @property
    def rewards(self) -> str:
        """The names to give --reward_funcs."""
        if published := self.layout.format:
            return published.rewards if self._problem_types <= {published.usual_type} else "omni_auto omni_format"
        try:
            return route(*self._problem_types).name if len(self._problem_types) == 1 else "omni_auto"
        except DataError:  # a problem_type of the user's own
            return "YOUR_REWARD"

    def warnings(self) -> Iterator[str]:
        """Yield the warnings for the user."""
        if self.missing.count:
            yield (
                f"the media of {self.missing.count} of these rows are missing:\n{self.missing}\nRelative paths start "
                f"at {self.files.root.absolute()}. Change that with --media-root, or leave them out with --skip-bad."
            )
        if self.lacking.count:
            remedy = "Fill it in. --skip-bad leaves out the rows that have no media at all."
            yield f"{self.lacking.count} of these rows have an empty media cell:\n{self.lacking}\n{remedy}"
        if self.overlong.count:
            yield f"the spans of {self.overlong.count} of these rows pass their clip's end:\n{self.overlong}"
        if not (self.layout.format or self.layout.roles.media):
            yield "no column names audio, an image or a video. If one does, say so, as in --columns clip=audio."
        if TRANSLATION in self._problem_types and not self._request.instruction:
            yield 'the prompt names no language. Name it, as in --instruction "Translate the speech into German."'

    def as_swift_reads(self) -> Iterator[Row | Problem]:
        """Return the rows as ms-swift would get them: converted, unless they are ms-swift rows already."""
        return self._each(self._as_it_is) if self.layout.is_for_swift else self.converted(for_training=False)

    def converted(
        self, flags: Sequence[str] = (), *, strict: bool = False, for_training: bool = True
    ) -> Iterator[Row | Problem]:
        """Yield ms-swift's rows, or raise DataError with commands that end in `flags`.

        With `strict`, a row without its media is a Problem too. Only `for_training` must a transcript have words,
        since error rates also count what is said over silence.
        """
        self.layout.infer_task(self.files, flags)
        return self._each(lambda row: self._swift_row(row, strict, for_training))

    def _each(self, convert: Callable[[Row], Values]) -> Iterator[Row | Problem]:
        for index, row in enumerate(self._source.rows()):
            if isinstance(row, Row):
                row.index = index
                try:
                    row.values = convert(row)
                except ValueError as error:
                    self.has_span_errors |= isinstance(error, SpanError)
                    row = self._problem(row, str(error))
            yield row

    def _problem(self, row: Row, cause: str) -> Problem:
        """Return a row's problem. Where rows share a line, it names the row's number and id too."""
        key = self.layout.roles.get(in_snake_case(row.values), "id")
        place = f"row {row.index + 1}{'' if key is None else f', id {key}'}: "
        return Problem(row.line, place + cause if self.layout.shares_lines else cause)

    def _as_it_is(self, row: Row) -> Values:
        """Return one of ms-swift's own rows, with its embedded media written to files."""
        values = row.values
        return values | {name: self._extracted(name, values[name]) for name in MEDIA_COLUMNS if values.get(name)}

    def _extracted(self, column: str, items: object) -> object:
        if isinstance(items, list):
            return [self._extracted(column, item) for item in items]
        is_embedded = isinstance(items.get("bytes") if isinstance(items, dict) else items, bytes)
        return self.files.locate(column[:-1], items) if is_embedded else items

    def _swift_row(self, row: Row, strict: bool, for_training: bool) -> Values:
        values = distinctly_named(row.values)
        task = self.layout.task(values)
        if for_training or task.problem_type != SPEECH:
            require_rewarded(task.problem_type, task.solution)
        media = {kind: [self._located(kind, item) for item in items] for kind, items in task.media.items()}
        extras = {"options": task.options, "duration": task.duration}
        if task.span or task.duration:
            extras |= self._cut(task, media, lambda cause: self.overlong.add(self._problem(row, cause)))
        if "video" in media:
            media["video"] = [one if isinstance(one, list) else frames_in(one) or one for one in media["video"]]
            if task.problem_type in (SPEECH, TRANSLATION) and "audio" not in media:
                self.variables.add("USE_AUDIO_IN_VIDEO=true")
        self._check_media(row, media, task.empty, strict)
        self._problem_types.add(task.problem_type)
        swift: Values = {"messages": [{"role": "user", "content": task.prompt(self._request.instruction)}]}
        swift |= {f"{kind}s": files for kind, files in media.items()}
        swift |= {"solution": task.solution, "problem_type": task.problem_type}
        return swift | {name: value for name, value in extras.items() if value} | self._other_columns(row, values)

    def _located(self, kind: str, item: object) -> str | list[str]:
        if kind == "video" and isinstance(item, list):
            return [self.files.locate("image", frame) for frame in item]
        return self.files.locate(kind, item)

    def _check_media(self, row: Row, media: Media, empty: Sequence[str], strict: bool) -> None:
        """Count a row's missing files and empty media cells. With `strict`, raise ValueError instead."""
        items = [item for items in media.values() for item in items]
        names = [name for item in items for name in (item if isinstance(item, list) else [item])]
        if absent := [name for name in names if not (name.startswith(URL) or os.path.isfile(name))]:
            if strict:
                raise ValueError(f"no file {', '.join(absent)}")
            self.missing.add(self._problem(row, f"no file {', '.join(absent)}"))
        if empty:
            if strict and not media:
                raise ValueError(f"it has no {' and no '.join(empty)}")
            self.lacking.add(self._problem(row, f"it has no {' and no '.join(empty)}"))

    def _cut(self, task: Task, media: Media, warn: Warn) -> Values:
        """Cut audio and frames. Return the further columns: their recording, and the window of a video file."""
        window = None if task.window is None or is_cut(media["video"][0], *task.window) else task.window
        recording = None
        if task.duration:
            within("its clip", task.duration, 0, float(task.solution.rpartition(" ")[2]), warn)
        if task.span:
            for at, name in enumerate(media.get("video", ())):
                if isinstance(name, list):
                    raise SpanError("its video is a list of frames, which has no times")
                fps = seconds("fps", task.fps) if (frames := frames_in(name)) else None
                start, end = within(name, length_of(name, fps), *task.span, warn)
                if fps:
                    recording, media["video"][at] = name, frames[math.floor(start * fps) : math.ceil(end * fps)]
                else:
                    window = start, end
            for at, name in enumerate(media.get("audio", ())):
                recording, media["audio"][at] = recording or name, self.files.cut(name, *task.span, warn)
        kwargs = window and {"video_start": window[0], "video_end": window[1]}
        return {"chat_template_kwargs": kwargs, "recording": recording}

    def _other_columns(self, row: Row, values: Values) -> dict[str, str]:
        """Return the id and the other columns, as text: ms-swift's loader needs one type in each column."""
        roles = self.layout.roles
        kept = {"id": roles.get(values, "id"), "recording": roles.get(values, "recording")}
        for column, value in row.values.items():
            if column not in self.kept_as:
                name = snake_case(column)
                is_used = name == roles.column("id") or self.layout.uses(name)
                self.kept_as[column] = None if is_used else f"source_{column}" if name in _RESERVED else column
            if kept_as := self.kept_as[column]:
                kept[kept_as] = value
        return {name: text for name, value in kept.items() if value is not None and (text := _as_text(value))}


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


def _as_text(value: object) -> str:
    """Return a cell as text, without its records and embedded files."""
    if not isinstance(value, list):
        return "" if isinstance(value, dict | bytes) else str(value)
    return ", ".join(str(item) for item in value if item is not None and not isinstance(item, dict | list | bytes))
