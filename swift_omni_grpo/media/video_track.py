"""Decodes chosen frames, and as few others as the codec allows."""

import bisect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import av
import numpy as np

from swift_omni_grpo.media.display import Display
from swift_omni_grpo.media.timeline import Index

if TYPE_CHECKING:
    from av.video.stream import VideoStream

_SKIPS_SAFELY = ("h264", "hevc")  # an unreferenced frame of these can be left out with no effect on the others


class FramePicker:
    """Decodes the wanted frames of a video stream from its packets, which must be fed in order.

    A frame's rank is its index in display order. `frames` maps each wanted rank to a future of its converted frame.
    """

    def __init__(
        self,
        stream: "VideoStream",
        index: Index,
        ranks: set[int],
        convert: Callable[[np.ndarray], np.ndarray],
        *,
        skip: bool,
    ) -> None:
        self.frames: dict[int, Future[np.ndarray]] = {}
        self._helper = ThreadPoolExecutor(1)  # converts one frame while the next ones decode
        self._converting: list[Future[np.ndarray]] = []
        self._codec, self._convert, self._wanted = stream.codec_context, convert, ranks
        self._display = Display(stream)
        self.damaged = False
        self._position = self._count = 0
        self._decoding = False
        self._rank_of: dict[int | None, int] | None = None
        self._needed = np.ones(len(index.pts), dtype=bool)
        self._may_skip = skip and index.timed and self._codec.name in _SKIPS_SAFELY
        if index.timed:
            order = sorted(index.shown, key=lambda at: index.pts[at] or 0)
            self._rank_of = {index.pts[order[rank]]: rank for rank in ranks}
            if skip:
                self._needed[:] = False
                for rank in ranks:
                    self._needed[_key_frame_of(order[rank], index) : order[rank] + 1] = True

    @property
    def complete(self) -> bool:
        return len(self.frames) == len(self._wanted)

    def feed(self, packet: av.Packet) -> None:
        needed = self._needed[self._position]
        self._position += 1
        if needed:
            if self._may_skip:
                self._codec.skip_frame = "DEFAULT" if packet.pts in (self._rank_of or ()) else "NONREF"
            self._decoding = True
            self._decode(packet)
        else:
            self.drain()

    def drain(self) -> None:
        """Take the frames that the decoder still holds, and reset it so that it can start at a later key frame."""
        if self._decoding:
            self._decoding = False
            self._decode(None)
            self._codec.flush_buffers()

    def held(self, ranks: list[int]) -> list[np.ndarray]:
        """Return the frames of these ranks. One that did not decode is replaced by the one before, as in a player."""
        decoded = sorted(self.frames)
        return [self.frames[decoded[max(bisect.bisect_right(decoded, rank) - 1, 0)]].result() for rank in ranks]

    def _decode(self, packet: av.Packet | None) -> None:
        try:
            frames = self._codec.decode(packet)
        except av.InvalidDataError:
            frames, self.damaged = [], True
        for frame in frames:
            self.damaged |= frame.is_corrupt
            rank = self._count if self._rank_of is None else self._rank_of.get(frame.pts)
            self._count += 1
            if rank in self._wanted:
                shown = self._display(frame)
                wait(self._converting)  # or full-size frames would pile up
                self.frames[rank] = self._helper.submit(self._convert, shown)
                self._converting = [self.frames[rank]]


def _key_frame_of(position: int, index: Index) -> int:
    """Return the position of the key frame at which decoding must start for the packet at `position`.

    In an open GOP, a frame that is shown before its key frame depends on the GOP before.
    """
    key = bisect.bisect_right(index.keys, position) - 1
    while key >= 0 and (index.pts[index.keys[key]] or 0) > (index.pts[position] or 0):
        key -= 1
    return index.keys[key] if key >= 0 else 0
