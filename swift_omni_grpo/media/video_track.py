"""Decodes chosen frames, and as few others as the codec allows."""

import bisect
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import av
import numpy as np

from swift_omni_grpo.media.display import Display
from swift_omni_grpo.media.timeline import Index

if TYPE_CHECKING:
    from av.video.stream import VideoStream

Resize = Callable[[np.ndarray], np.ndarray]  # from (height, width, 3) to (3, new height, new width)
_SKIPS_SAFELY = ("h264", "hevc")  # an unreferenced frame of these can be left out with no effect on the others


class FramePicker:
    """Decodes the `wanted` frames of a video stream from its packets, which must be fed in order.

    Frames are numbered in display order, and `frames` maps each number to a future of the resized frame. With `skip`,
    the packets on which no wanted frame depends are left out.
    """

    def __init__(self, stream: "VideoStream", index: Index, wanted: set[int], resize: Resize, *, skip: bool) -> None:
        self.frames: dict[int, Future[np.ndarray]] = {}
        self.damaged = False
        self._thread = ThreadPoolExecutor(1)  # resizes one frame while the next ones decode
        self._codec, self._display = stream.codec_context, Display(stream)
        self._wanted, self._resize = wanted, resize
        self._decoding = False
        order = sorted(index.shown, key=lambda at: index.pts[at] or 0)
        self._number_of = {index.pts[order[number]]: number for number in wanted} if index.timed else {}
        self._counter = itertools.count()  # numbers the frames of a stream without timestamps
        self._skips_unreferenced = skip and index.timed and self._codec.name in _SKIPS_SAFELY
        needed = np.full(len(index.pts), not (skip and index.timed))
        for number in wanted:
            needed[_key_frame_of(order[number], index) : order[number] + 1] = True
        self._needed = iter(needed)

    @property
    def complete(self) -> bool:
        return len(self.frames) == len(self._wanted)

    def feed(self, packet: av.Packet) -> None:
        if self.complete or not next(self._needed, False):
            return self.drain()
        if self._skips_unreferenced:
            self._codec.skip_frame = "DEFAULT" if packet.pts in self._number_of else "NONREF"
        self._decoding = True
        self._decode(packet)

    def drain(self) -> None:
        """Take the frames that the decoder still holds, and reset it so that it can start at a later key frame."""
        if self._decoding:
            self._decoding = False
            self._decode(None)
            self._codec.flush_buffers()

    def stack(self, numbers: list[int]) -> np.ndarray:
        """Return these frames as (frames, 3, height, width). As in a player, a lost frame repeats the one before."""
        decoded = sorted(self.frames)
        shown = [decoded[max(bisect.bisect_right(decoded, number) - 1, 0)] for number in numbers]
        return np.stack([self.frames[number].result() for number in shown])

    def _decode(self, packet: av.Packet | None) -> None:
        try:
            frames = self._codec.decode(packet)
        except av.InvalidDataError:
            frames, self.damaged = [], True
        for frame in frames:
            self.damaged |= frame.is_corrupt
            number = self._number_of.get(frame.pts) if self._number_of else next(self._counter)
            if number in self._wanted:
                pixels = self._display(frame)
                wait(list(self.frames.values())[-1:])  # for the frame before, or full-size frames would pile up
                self.frames[number] = self._thread.submit(self._resize, pixels)


def _key_frame_of(position: int, index: Index) -> int:
    """Return the position of the key frame at which decoding must start for the packet at `position`.

    In an open GOP, a frame that is shown before its key frame depends on the GOP before.
    """
    key = bisect.bisect_right(index.keys, position) - 1
    while key >= 0 and (index.pts[index.keys[key]] or 0) > (index.pts[position] or 0):
        key -= 1
    return index.keys[key] if key >= 0 else 0
