"""Decodes a video, or a span of it, together with its audio."""

import contextlib
from dataclasses import replace
from typing import IO, Any

import av
import numpy as np
from qwen_omni_utils import vision_process

from swift_omni_grpo.media import sampling
from swift_omni_grpo.media.audio import AudioTrack, default_track
from swift_omni_grpo.media.files import (
    SHORTEST_AUDIO,
    open_container,
    refuse_if_larger,
    require_finite,
)
from swift_omni_grpo.media.job import Clip
from swift_omni_grpo.media.span import Span
from swift_omni_grpo.media.timeline import Index, Timeline, Unreadable, Window, packets, scan
from swift_omni_grpo.media.video_track import FramePicker, Resize


def read_video(file: IO[bytes], options: dict[str, Any], threads: int) -> Clip:
    """Index a video's packets, choose its frames, and decode them together with the audio of the same span."""
    request, (index, timeline) = options["request"], _indexed(file, options)
    numbers, fps, times = sampling.choose(timeline, request)
    length = len(timeline.frames) / timeline.rate
    start = min(max(request.get("video_start") or 0, 0), length)
    end = None if request.get("video_end") is None else min(request["video_end"], length)
    seconds = (length if end is None else end) - start
    resize, by_decord = sampling.Resizer(len(numbers), request, options["patch_size"]), options["backend"] == "decord"
    heard = timeline.origin + start, None if end is None else timeline.origin + end
    clip = _picked(file, options, threads, index, [] if by_decord else numbers, resize, heard, seconds)
    shown = _by_decord(file, options) if by_decord else replace(clip, fps=fps, times=times)
    window = timeline.origin + np.array([start, start + seconds])
    damaged = clip.damaged or index.damaged
    return replace(clip, frames=shown.frames, fps=shown.fps, times=shown.times, damaged=damaged, window=window)


def read_span(kind: str, file: IO[bytes], span: Span, resize: Resize, options: dict[str, Any], threads: int) -> Clip:
    """Decode a span's frames, its audio or both. Only its own packets are read, so it costs the same anywhere."""
    start, end = span.window
    for lead in (2, 30):  # in some formats a seek lands after the key frame
        with contextlib.suppress(av.FFmpegError):  # and some cannot seek at all, so the whole file is read
            index, timeline = _indexed(file, options, window := (start - lead, end))
            if timeline and index.timed and index.keys and (start < lead or index.first_shown <= start):
                break
    else:
        (index, timeline), window = _indexed(file, options), None
    count = 0 if kind == "audio" else span.frames
    times = start + (np.arange(count) + 0.5) / max(count, 1) * (end - start)
    instants = ((times - timeline.origin) * timeline.rate + 1e-6).astype(int).clip(0, len(timeline.frames) - 1)
    options = options | ({"rate": None} if kind == "image" else {})
    numbers = timeline.frames[instants].tolist()
    clip = _picked(file, options, threads, index, numbers, resize, (start, end), end - start, window)
    if kind == "image":
        return replace(clip, frames=np.asarray(clip.frames)[0].transpose(1, 2, 0))
    return replace(clip, fps=count / (end - start), times=times - span.origin)


def _indexed(file: IO[bytes], options: dict[str, Any], window: Window | None = None) -> tuple[Index, Any]:
    """Return the index of a video or of a `window` of it, and its timeline, which is None for an empty window."""
    with open_container(file, options) as container:
        if not container.streams.video:
            raise Unreadable("it has no video track")
        video = container.streams.best("video")
        if video.codec_context is None:
            raise Unreadable("FFmpeg has no decoder for its video track")
        refuse_if_larger(video.width, video.height, options)
        index = scan(container, video, default_track(container), options["max_seconds"], window)
        return index, Timeline.of(index, video) if index.shown else None


def _picked(
    file: IO[bytes],
    options: dict[str, Any],
    threads: int,
    index: Index,
    numbers: list[int],
    resize: Resize,
    heard: tuple[float, float | None],
    seconds: float,
    window: Window | None = None,
) -> Clip:
    """Decode the frames with these `numbers` in `index`, and the audio that is `heard`, which lasts `seconds`."""
    wanted = set(numbers)
    # Some streams mark frames as keys that are not enough to start from; those get a second, full pass.
    for skip in (True, False):
        with open_container(file, options) as container:
            video, audio = container.streams.best("video"), default_track(container)
            video.thread_type, video.thread_count = "AUTO", threads
            picker = FramePicker(video, index, wanted, resize, skip=skip)
            track = AudioTrack(audio, options["rate"], *heard) if audio and options["rate"] else None
            for packet in packets(container, window, video, *([audio] if track else [])):
                if packet.stream is video:
                    picker.feed(packet)
                elif track:
                    track.feed(packet)
            picker.drain()
            samples = require_finite(track.samples(at_least=max(seconds, SHORTEST_AUDIO))) if track else None
        if picker.complete:
            break
    if wanted and (lost := len(wanted) - len(picker.frames)) >= len(picker.frames):
        raise Unreadable(f"it is damaged: {lost} of the frames to sample do not decode")
    damaged = picker.damaged or not picker.complete or bool(track and track.damaged_packets)
    clip = Clip(picker.stack(numbers) if wanted else None, audio=samples, damaged=damaged)
    return with_audio(clip, seconds, options["rate"])


def _by_decord(file: IO[bytes], options: dict[str, Any]) -> Clip:
    """Return the frames that stock ms-swift reads with decord, which counts frames and ignores their timestamps."""
    file.seek(0)
    try:
        frames, source, fps = vision_process._read_video_decord({**options["request"], "video": file})
    except ImportError:
        raise
    except Exception as error:  # decord's own class, or RuntimeError
        raise Unreadable(f"decord cannot read it: {error}") from error
    resize = sampling.Resizer(len(frames), options["request"], options["patch_size"])
    resized = np.stack([resize(frame) for frame in frames.permute(0, 2, 3, 1).numpy()])
    return Clip(resized, fps, times=np.divide(source["frames_indices"], source["fps"]))


def with_audio(clip: Clip, seconds: float, rate: int | None) -> Clip:
    """Return a video's clip with silence in the place of a missing audio track, if a `rate` asks for its audio."""
    if clip.audio is not None or not rate:
        return clip
    silence = np.zeros(round(max(seconds, SHORTEST_AUDIO) * rate), dtype=np.float32)
    return replace(clip, audio=silence, made_up_audio=True)
