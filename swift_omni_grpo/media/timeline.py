"""Works out when each frame of a video is shown, from its packets alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from av import Packet
    from av.audio.stream import AudioStream
    from av.container import InputContainer
    from av.video.stream import VideoStream

_FINEST_GRID = 30.0  # frames a second, on which a variable rate is sampled
_LEAD = 0.25  # audio that starts earlier than this before the video is content, not an encoder's delay
_SHORTFALL = 1.0  # seconds by which a whole file may fall short of its header
_INTERLEAVING = 10.0  # seconds by which FFmpeg lets one stream's packets lag behind another's

Window = tuple[float, float]  # in the file's time


class Unreadable(Exception):
    """A file cannot be used. The message gives the reason in words for the user."""


@dataclass
class Index:
    """An index of the video stream's packets, in decoding order."""

    pts: list[int | None] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # positions of key frames
    shown: list[int] = field(default_factory=list)  # positions that an edit list does not cut
    last_duration: float = 0.0
    audio_start: float | None = None
    damaged: bool = False
    first_shown: float = 0.0  # in the file's time

    @property
    def timed(self) -> bool:
        """Return whether every packet has a timestamp of its own."""
        return None not in self.pts and len(set(self.pts)) == len(self.pts)


def packets(container: "InputContainer", window: Window | None, *streams: object) -> "Iterator[Packet]":
    """Yield the packets of `streams`, or of all. With a `window`, seek to its start and stop soon after its end."""
    if window and window[0] > (container.start_time or 0) / 1e6:
        container.seek(round(window[0] * 1e6))
    for packet in container.demux(*streams):
        if window and packet.dts is not None and packet.dts * packet.time_base > window[1] + _INTERLEAVING:
            return
        if packet.size:
            yield packet


def scan(
    container: "InputContainer",
    video: "VideoStream",
    audio: "AudioStream | None",
    longest: float,
    window: Window | None = None,
) -> Index:
    """Index the packets of a file, or of a `window` of it, without decoding them.

    Raise Unreadable if the file is truncated, or over `longest` seconds.
    """
    index, first, end, video_end = Index(), float("inf"), float("-inf"), float("-inf")
    for packet in packets(container, window):
        if packet.is_corrupt and packet.stream is video and container.format.name != "mpegts":
            raise Unreadable("it is truncated: its last packet is incomplete")
        if packet.pts is not None and not packet.is_discard:
            start, duration = float(packet.pts * packet.time_base), float((packet.duration or 0) * packet.time_base)
            first, end = min(first, start), max(end, start + duration)
            if packet.stream is audio and index.audio_start is None:
                index.audio_start = start
            if packet.stream is video and start > video_end:
                video_end, index.last_duration = start, duration
        if packet.stream is video:
            if packet.is_keyframe:
                index.keys.append(len(index.pts))
            if not packet.is_discard:
                index.shown.append(len(index.pts))
            index.pts.append(packet.pts)
    if index.keys and index.keys[0] and index.timed:  # cut between key frames: a player starts at the first
        key = index.keys[0]
        shown = [at for at in index.shown if at >= key and (index.pts[at] or 0) >= (index.pts[key] or 0)]
        index.shown, index.damaged = shown, shown != index.shown
    if not (index.shown or window):
        raise Unreadable("it has no frames; it may be truncated")
    index.first_shown = float(min((index.pts[at] or 0 for at in index.shown), default=0) * (video.time_base or 0))
    refuse_if_longer(end - first, longest)
    promised = (container.duration or 0) / 1e6
    # Some formats count their duration from zero, others from their first packet.
    if index.timed and not window and max(end, end - first) < promised - max(_SHORTFALL, 0.02 * promised):
        raise Unreadable(f"it is truncated: its header promises {promised:.1f} s, and it holds {end - first:.1f} s")
    return index


def refuse_if_longer(seconds: float, longest: float) -> None:
    """Raise Unreadable if a duration is over the limit."""
    if seconds > longest:
        raise Unreadable(f"it lasts {seconds:.0f} s, and OMNI_GRPO_MAX_MEDIA_SECONDS is {longest:g}")


@dataclass
class Timeline:
    """Maps evenly spaced instants to the frame on screen at each. At a constant rate, each frame is one instant."""

    origin: float  # the file's time of instant 0
    rate: float
    frames: np.ndarray  # for each instant, the frame's index in display order

    @classmethod
    def of(cls, index: Index, video: Any) -> "Timeline":
        """Return the timeline of an indexed video stream."""
        count = len(index.shown)
        stated = float(video.average_rate or video.guessed_rate or _FINEST_GRID)
        if not index.timed:  # a raw stream, or AVI with reordered frames: the header's rate is all there is
            return cls(index.audio_start or 0.0, stated, np.arange(count))
        times = np.sort(np.array([index.pts[at] for at in index.shown], dtype=float)) * float(video.time_base)
        origin = times[0]
        if index.audio_start is not None and index.audio_start < origin - _LEAD:
            origin = index.audio_start
        times -= origin
        end = times[-1] + (index.last_duration or 1 / stated)
        for rate in (stated, count / end):
            if np.abs(times * rate - np.arange(count)).max() < 0.5 and end * rate < count + 1.5:
                return cls(origin, rate, np.arange(count))
        rate = max(count / end, _FINEST_GRID)
        instants = (np.arange(max(round(end * rate), 1)) + 0.25) / rate  # a little late, since timestamps are rounded
        return cls(origin, rate, (np.searchsorted(times, instants, side="right") - 1).clip(min=0))
