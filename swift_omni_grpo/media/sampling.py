"""Chooses a video's frames and their size as qwen-omni-utils does, so that both match stock ms-swift.

qwen-vl-utils has the same code, so a Qwen-VL model supplies only its constants.
"""

import math
from typing import Any

import numpy as np
import torch
from qwen_omni_utils import vision_process
from torchvision.transforms import InterpolationMode, functional

from swift_omni_grpo.media.span import Span
from swift_omni_grpo.media.timeline import Timeline, Unreadable

_NARROWEST = 50  # a crop's longer side over its shorter. Processors refuse more than 200


def choose(timeline: Timeline, request: dict[str, Any]) -> tuple[list[int], float, np.ndarray]:
    """Return the indices of the frames to sample, counted in display order, their rate, and their times in seconds."""
    instants = len(timeline.frames)
    if instants < vision_process.FRAME_FACTOR:
        count, fps = vision_process.FRAME_FACTOR, request.get("fps", vision_process.FPS)
        return [int(timeline.frames[0])] * count, fps, np.zeros(count)
    try:
        first, last, span = vision_process.calculate_video_frame_range(request, instants, timeline.rate)
        count = vision_process.smart_nframes(request, total_frames=span, video_fps=timeline.rate)
    except (ValueError, AssertionError) as error:
        raise Unreadable(f"its frames cannot be sampled: {error}") from error
    chosen = torch.linspace(first, last, count).round().long().tolist()
    return timeline.frames[chosen].tolist(), count / span * timeline.rate, np.divide(chosen, timeline.rate)


class SpanResizer:
    """Crops a span's frames to its box, and scales them to its budget. It takes and returns what `Resizer` does.

    A whole frame is never enlarged beyond the prompt's. A crop is, up to the size of the whole frame.
    """

    def __init__(self, span: Span, patch_size: int | None) -> None:
        self._span, self._factor = span, patch_size * vision_process.SPATIAL_MERGE_SIZE if patch_size else 1
        self._size: tuple[int, ...] | None = None

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        (height, width), (left, top, right, bottom) = frame.shape[:2], self._span.box or (0, 0, 1, 1)
        rows, columns = (
            slice(int(a * n), math.ceil(b * n)) for a, b, n in ((top, bottom, height), (left, right, width))
        )
        crop = frame[rows, columns]
        self._size = self._size or self._size_for(len(crop), crop.shape[1], min(self._span.pixels, height * width))
        return _resized(crop, self._size)

    def _size_for(self, height: int, width: int, pixels: int) -> tuple[int, ...]:
        tokens, ratio = max(pixels // self._factor**2, 1), min(max(height / width, 1 / _NARROWEST), _NARROWEST)
        rows = min(max(round(math.sqrt(tokens * ratio)), 1), tokens)
        size = rows * self._factor, min(tokens // rows, round(rows / ratio) or 1) * self._factor
        return max(size, tuple(self._span.least), key=math.prod)


def _resized(frame: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    pixels = torch.from_numpy(np.ascontiguousarray(frame))[None].permute(0, 3, 1, 2)
    return functional.resize(pixels, size, InterpolationMode.BICUBIC, antialias=True)[0].numpy()


class Resizer:
    """Resizes frames as `fetch_video` does, but one at a time, so that only small frames are held.

    It takes (height, width, 3) and returns (3, new height, new width).
    """

    def __init__(self, count: int, request: dict[str, Any], patch_size: int) -> None:
        self._count, self._request = count, request
        self._factor = patch_size * vision_process.SPATIAL_MERGE_SIZE
        self._size: tuple[int, int] | None = None

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        self._size = self._size or self._size_for(*frame.shape[:2])
        return _resized(frame, self._size)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width that `fetch_video` gives frames of this size. It does not expose its budget."""
        request, token = self._request, self._factor**2
        if "resized_height" in request and "resized_width" in request:
            return vision_process.smart_resize(request["resized_height"], request["resized_width"], self._factor)
        least = request.get("min_pixels", vision_process.VIDEO_MIN_TOKEN_NUM * token)
        total = request.get("total_pixels", vision_process.MODEL_SEQ_LEN * token * 0.9)
        share = total / self._count * vision_process.FRAME_FACTOR
        most = max(min(vision_process.VIDEO_MAX_TOKEN_NUM * token, share), int(least * 1.05))
        most = min(request.get("max_pixels", most), most)
        return vision_process.smart_resize(height, width, self._factor, least, most)
