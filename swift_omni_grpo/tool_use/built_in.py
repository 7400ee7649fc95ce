"""The tools `watch`, `listen` and `zoom`, which fetch a part of the row's own media in more detail."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from swift_omni_grpo.errors import MediaError, ToolError
from swift_omni_grpo.media import active_settings, reading
from swift_omni_grpo.media.job import Clip
from swift_omni_grpo.media.span import Span
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.models.token_counts import audio_window
from swift_omni_grpo.tool_use.registry import Tool
from swift_omni_grpo.tool_use.results import Item

if TYPE_CHECKING:
    from swift.template import Template

Box = Annotated[list[Annotated[float, Field(ge=0, le=1000)]], Field(min_length=4, max_length=4)]
Index = Annotated[int, Field(description="Which of the prompt's items, counted from 1.")]
_LEAST_FPS = 4
_SHORTEST = 0.1  # seconds
_MEL_FRAMES = 100  # in a second
_TOKEN_SIDE = 28  # pixels, for a model whose processor decides an image's tokens by itself


class RowMedia:
    """One row's media. The docstrings of `watch`, `listen` and `zoom` are what the model reads."""

    def __init__(self, template: "Template", row: dict[str, Any], budget: int) -> None:
        """`row` has the prompt's images, audios and videos, and a result may take `budget` tokens."""
        self._template, self._spec, self._budget = template, spec_of(template), budget
        self._request = row.get("chat_template_kwargs") or {}
        self._items = {kind: [(kind, item) for item in row[f"{kind}s"]] for kind in self._spec.kinds}

    def tools(self) -> dict[str, Tool]:
        """Return the tools that have something to fetch. A video that is a list of frames has no file to go back to."""
        tools = {}
        for name, described in TOOLS.items():
            if any(isinstance(item, str) for _, item in self._items_for(name)):
                tools[name] = replace(described, function=getattr(self, name))
        return tools

    def watch(self, start: float, end: float, index: Index = 1) -> list[str | Item]:
        """Watch the video from start to end, in seconds, in more detail. A shorter span shows more."""
        _, item, seen = self._prompt_item("watch", index)
        span, (height, width) = _span_in(seen, start, end), np.asarray(seen.frames).shape[2:]
        token, seconds = self._token_pixels(), (span.end or 0) - start
        each = max(height * width // token, 1)  # tokens for two frames
        heard = self._audio_tokens(seconds) if seen.audio is not None else 0
        pairs = min((self._budget - heard) // each, math.ceil(seconds * max(2 * seen.fps, _LEAST_FPS) / 2))
        if pairs <= seconds * seen.fps / 2:
            a_second = each * seen.fps / 2 + heard / seconds
            raise _too_long((self._budget - each) / a_second)
        pixels = (self._budget - heard) // pairs * token
        return _fetched("video", item, replace(span, frames=2 * pairs, pixels=pixels, least=(height, width)))

    def listen(self, start: float, end: float, index: Index = 1) -> list[str | Item]:
        """Listen to the audio from start to end, in seconds."""
        _, item, seen = self._prompt_item("listen", index)
        span, extractor = _span_in(seen, start, end), self._template.processor.feature_extractor
        window = audio_window(self._template.processor) if self._spec.packs_media else extractor.n_samples
        seconds, tokens = (span.end or 0) - start, self._audio_tokens((span.end or 0) - start)
        longest = min((window or math.inf) / extractor.sampling_rate, self._budget / (self._audio_tokens(1) or 1e-9))
        if seconds > longest or tokens > self._budget:
            raise _too_long(min(longest, seconds - _SHORTEST))
        return _fetched("audio", item, span)

    def zoom(self, box: Box, time: float | None = None, index: Index = 1) -> list[str | Item]:
        """Enlarge the box [x1, y1, x2, y2] of the image, or of the video at a time in seconds. Sides run 0 to 1000."""
        kind, item, seen = self._prompt_item("zoom", index)
        left, top, right, bottom = shares = tuple(side / 1000 for side in box)
        if left >= right or top >= bottom:
            raise ToolError("x1 must be less than x2, and y1 less than y2.")
        budget = self._budget * self._token_pixels()
        span = Span(box=shares, pixels=budget)
        if kind == "video":
            if time is None or not 0 <= time <= math.ceil(_length(seen)):
                raise ToolError(f"give a time from 0 to {_length(seen):.1f} seconds.")
            span = replace(span, start=min(time, _length(seen)), origin=float(np.asarray(seen.window)[0]))
        shape = np.asarray(seen.frames).shape
        before = math.prod(shape[2:]) if kind == "video" else min(math.prod(shape[:2]), self._most_image_pixels())
        if (right - left) * (bottom - top) * before >= min(budget, self._most_image_pixels()):
            raise ToolError("a box this large would show nothing new. Choose a smaller one.")
        return [Item("image", span.of(item))]

    def _items_for(self, tool: str) -> list[tuple[str, Any]]:
        kinds = {"watch": ["video"], "listen": ["audio", "video"], "zoom": ["image", "video"]}[tool]
        return [one for kind in kinds for one in self._items.get(kind, ())] if kinds[0] in self._items else []

    def _prompt_item(self, tool: str, index: int) -> tuple[str, str, Clip]:
        """Return the kind and the name of the item that the model means, and the clip that its prompt holds of it."""
        items = self._items_for(tool)
        if not (1 <= index <= len(items) and isinstance(items[index - 1][1], str)):
            raise ToolError(f"index {index} names nothing to {tool}. The prompt has {len(items)}.")
        kind, item = items[index - 1]
        row = {"messages": [], f"{kind}s": [item], "chat_template_kwargs": self._request}
        (clip,) = reading.engine().read(reading.jobs_of_row(self._template, row))
        if isinstance(clip, MediaError):
            raise MediaError(clip.file, clip.reason)
        return kind, item, clip

    def _audio_tokens(self, seconds: float) -> int:
        return self._spec.audio_tokens(math.ceil(round(seconds * _MEL_FRAMES, 6)))

    def _token_pixels(self) -> int:
        images = self._template.processor.image_processor
        return (images.patch_size * images.merge_size if self._spec.vision_utils else _TOKEN_SIDE) ** 2

    def _most_image_pixels(self) -> float:
        """Return the size to which the template shrinks any image."""
        tokens = self._spec.vision_utils and active_settings.vision_constants(self._spec)["IMAGE_MAX_TOKEN_NUM"]
        limits = (self._request.get("max_pixels") or (tokens or 0) * self._token_pixels(), self._template.max_pixels)
        return min(filter(None, limits), default=math.inf)


def _length(clip: Clip) -> float:
    return float(np.diff(np.asarray(clip.window))[0])


def _span_in(clip: Clip, start: float, end: float) -> Span:
    """Return a span of the row's clip, or raise ToolError. An end that rounds the clip's length up is that length."""
    length = _length(clip)
    if not (start >= 0 and end <= math.ceil(length) and start < length):
        raise ToolError(f"the clip runs from 0 to {length:.1f} seconds.")
    if (end := min(end, length)) - start < _SHORTEST - 1e-9:
        raise ToolError(f"the end must be at least {_SHORTEST} seconds after the start.")
    return Span(start, end, float(np.asarray(clip.window)[0]))


def _too_long(longest: float) -> ToolError:
    if longest < _SHORTEST:
        return ToolError("this clip cannot be shown in more detail.")
    return ToolError(f"that span is too long. Ask for {math.floor(10 * longest) / 10:g} seconds or less.")


def _fetched(kind: str, item: str, span: Span) -> list[str | Item]:
    start, end = span.start or 0.0, span.end or 0.0
    return [f"{start:g} to {round(end, 2):g} s: ", Item(kind, span.of(item), (start, end))]


TOOLS = {name: Tool.of(getattr(object.__new__(RowMedia), name)) for name in ("watch", "listen", "zoom")}
