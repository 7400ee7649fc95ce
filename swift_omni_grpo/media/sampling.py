"""Chooses a video's frames and their size by calling qwen-omni-utils, so that both match stock ms-swift.

qwen-vl-utils has the same code, so a Qwen-VL model supplies only its constants.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from qwen_omni_utils import vision_process
from torchvision.transforms import InterpolationMode, functional

from swift_omni_grpo.media.timeline import Timeline, Unreadable
from swift_omni_grpo.utils.overrides import temporarily


class Pace(NamedTuple):
    """The rate of the sampled frames, and their times in seconds, as (frames,)."""

    fps: float
    times: np.ndarray


def use_constants(constants: dict[str, Any]) -> None:
    """Set qwen-omni-utils' constants, such as FPS and the token limits.

    A worker serves only one job, so it may set them for the whole module.
    """
    vars(vision_process).update(constants)


def choose(timeline: Timeline, request: dict[str, Any]) -> tuple[list[int], Pace]:
    """Return the indices of the frames to sample, counted in display order, and their rate and times."""
    instants = len(timeline.frames)
    if instants < vision_process.FRAME_FACTOR:
        count, fps = vision_process.FRAME_FACTOR, request.get("fps", vision_process.FPS)
        return [int(timeline.frames[0])] * count, Pace(fps, np.zeros(count))
    try:
        first, last, span = vision_process.calculate_video_frame_range(request, instants, timeline.rate)
        count = vision_process.smart_nframes(request, total_frames=span, video_fps=timeline.rate)
    except (ValueError, AssertionError) as error:
        raise Unreadable(f"its frames cannot be sampled: {error}") from error
    chosen = torch.linspace(first, last, count).round().long().tolist()
    return timeline.frames[chosen].tolist(), Pace(count / span * timeline.rate, np.divide(chosen, timeline.rate))


def fetch(
    video: str | Sequence[object],
    request: dict[str, Any],
    patch_size: int,
    reader: Callable[[object], object] | None = None,
) -> tuple[Any, Pace]:
    """Call qwen-omni-utils' `fetch_video`, with `reader` in the place of its backends and of their fallback.

    Return the frames as (frames, 3, height, width), and their rate and times.
    """
    backends = dict.fromkeys(vision_process.VIDEO_READER_BACKENDS, reader)
    with temporarily(vision_process, VIDEO_READER_BACKENDS=backends, get_video_reader_backend=lambda: "decord"):
        (frames, source), fps = vision_process.fetch_video({**request, "video": video}, patch_size, True, True)
    return frames, Pace(fps, np.divide(source["frames_indices"], source["fps"]))


class Resizer:
    """Resizes frames as `fetch_video` does, but one at a time, so that only small frames are held.

    It takes (height, width, 3) and returns (3, new height, new width).
    """

    def __init__(self, count: int, request: dict[str, Any], patch_size: int) -> None:
        self._count, self._request, self._patch_size = count, request, patch_size
        self._size: list[int] | None = None

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        self._size = self._size or self._size_for(*frame.shape[:2])
        pixels = torch.from_numpy(np.ascontiguousarray(frame))[None].permute(0, 3, 1, 2)
        return functional.resize(pixels, self._size, InterpolationMode.BICUBIC, antialias=True)[0].numpy()

    def _size_for(self, height: int, width: int) -> list[int]:
        """Return the height and width to which `fetch_video` would resize frames of this size.

        Its pixel budget is not exposed, so this runs it on a video without pixels and intercepts the resize.
        """
        shape_only = torch.empty(1).expand(self._count, 3, height, width)
        with temporarily(functional, resize=lambda video, size, **_: torch.tensor(size)):
            size, _ = fetch(
                "", self._request, self._patch_size, lambda _: (shape_only, {"frames_indices": [], "fps": 1}, 0)
            )
        return size.long().tolist()
