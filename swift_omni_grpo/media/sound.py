"""Decodes a sound track to mono, placed on the picture's clock."""

from typing import Any

import av
import numpy as np

_JITTER = 0.05  # seconds; a smaller step in the timestamps is rounding, not a gap
_MARGIN = 1.0  # decoded around a window, so that the decoder and the resampler have settled


class SoundTrack:
    """Feed it packets in order. Times are the file's; with no `start`, the sound begins at its first sample."""

    def __init__(self, stream: Any, rate: int, start: float | None = None, end: float | None = None) -> None:
        self._codec, self._rate, self._start, self._end = stream.codec_context, rate, start, end
        self._pieces: list[tuple[float, list[np.ndarray]]] = []  # unbroken stretches, with their start times
        self._converter: Any = None
        self._format: object = None
        self._next = 0.0

    @property
    def seconds(self) -> float:
        return self._next - self._pieces[0][0] if self._pieces else 0.0

    def feed(self, packet: Any) -> None:
        if packet.pts is not None and self._start is not None:
            time = float(packet.pts * packet.time_base)
            if time < self._start - _MARGIN or (self._end is not None and time > self._end + _MARGIN):
                return
        for frame in self._codec.decode(packet):
            self._add(frame)

    def samples(self, at_least: float = 0.0) -> np.ndarray:
        for frame in self._codec.decode(None):
            self._add(frame)
        self._convert(None)
        start = self._start if self._start is not None else self._pieces[0][0] if self._pieces else 0.0
        placed = [(round((time - start) * self._rate), np.concatenate(parts)) for time, parts in self._pieces if parts]
        length = max([round(at_least * self._rate), *(at + len(piece) for at, piece in placed)])
        track = np.zeros(length if self._end is None else round((self._end - start) * self._rate), dtype=np.float32)
        for at, piece in placed:
            kept = piece[max(-at, 0) : max(len(track) - at, 0)]
            track[max(at, 0) : max(at, 0) + len(kept)] = kept
        return track

    def _add(self, frame: Any) -> None:
        time = self._next if frame.time is None else frame.time
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        if form != self._format or abs(time - self._next) > _JITTER:
            self._convert(None)
            # FFmpeg's downmix, which keeps a centre channel, and so the speech, at its full level.
            self._converter = av.AudioResampler(format="flt", layout="mono", rate=self._rate)
            self._format, self._next = form, time
            self._pieces.append((time, []))
        self._next += frame.samples / frame.sample_rate
        self._convert(frame)

    def _convert(self, frame: Any) -> None:
        for converted in self._converter.resample(frame) if self._converter else ():
            self._pieces[-1][1].append(converted.to_ndarray()[0])
