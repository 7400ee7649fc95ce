"""Turns a job into a clip. Runs in a worker process, which may be killed at any moment."""

import os
from dataclasses import replace
from typing import IO, Any

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from qwen_omni_utils import vision_process

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import sampling
from swift_omni_grpo.media.audio import AudioTrack, default_track
from swift_omni_grpo.media.display import as_animated_png, as_shown
from swift_omni_grpo.media.files import (
    SHORTEST_AUDIO,
    open_container,
    open_source,
    refuse_if_larger,
    refuse_if_oversized,
    require_finite,
)
from swift_omni_grpo.media.job import Clip, Job
from swift_omni_grpo.media.span import Span
from swift_omni_grpo.media.timeline import Unreadable, refuse_if_longer
from swift_omni_grpo.media.video import read_span, read_video, with_audio


def decode(job: Job, threads: int) -> Clip:
    """Decode a job's media. Raise MediaError for anything that is the file's fault."""
    options = job.options
    vars(vision_process).update(options.get("constants", {}))  # such as FPS; a worker serves only this job
    try:
        if job.kind == "frames":
            return _from_images([decode(Job("image", (source,), options), threads) for source in job.sources], options)
        with open_source(job.sources[0], options["max_bytes"]) as file:
            if not (size := file.seek(0, os.SEEK_END)):
                raise Unreadable("it is empty")
            refuse_if_oversized(size, options["max_bytes"])
            file.seek(0)
            if "span" in options:
                return _span(job.kind, file, options, threads)
            if job.kind == "image":
                return _image(file, options)
            return (
                read_video(_playable(file, options), options, threads) if job.kind == "video" else _audio(file, options)
            )
    except Unreadable as error:
        raise MediaError(job.name, str(error)) from error
    except (av.FFmpegError, OSError, ValueError, EOFError, SyntaxError) as error:  # requests raises OSErrors
        reason = getattr(error, "strerror", None) or str(error)
        raise MediaError(job.name, f"it cannot be read as {job.kind}: {reason}") from error


def _image(file: IO[bytes], options: dict[str, Any]) -> Clip:
    Image.MAX_IMAGE_PIXELS = None  # ours applies
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        raise Unreadable("it is not an image") from None
    refuse_if_larger(image.width, image.height, options)
    if max(image.size) > (ratio := vision_process.MAX_RATIO) * min(image.size):
        raise Unreadable(f"it is {image.width} x {image.height}, and the model takes no sides beyond {ratio} to 1")
    shown, damaged = as_shown(image)
    return Clip(np.asarray(shown), damaged=damaged)


def _playable(file: IO[bytes], options: dict[str, Any]) -> IO[bytes]:
    """Return a file that FFmpeg can decode as a video: a WebP is converted to an animated PNG."""
    if file.read(12)[8:] != b"WEBP":
        return file
    image: Any = Image.open(file)
    refuse_if_larger(image.width, image.height, options)
    if 4 * image.width * image.height * image.n_frames > options["max_bytes"]:
        raise Unreadable(f"its {image.n_frames} frames are larger than OMNI_GRPO_MAX_MEDIA_GB")
    return as_animated_png(image)


def _from_images(clips: list[Clip], options: dict[str, Any]) -> Clip:
    """Return the video that a list of decoded images makes."""
    if not clips:
        raise Unreadable("it has no frames")
    images = [Image.fromarray(np.asarray(clip.frames)) for clip in clips]
    size = images[0].size  # as a slide show does, each is fitted into the first one's shape
    images = [image if image.size == size else ImageOps.pad(image, size) for image in images]
    request = {**options["request"], "video": images, "sample_fps": vision_process.FPS}
    (frames, source), fps = vision_process.fetch_video(request, options["patch_size"], True, True)
    clip = Clip(frames.byte().numpy(), fps, times=np.divide(source["frames_indices"], source["fps"]))
    return with_audio(replace(clip, damaged=any(one.damaged for one in clips)), len(frames) / fps, options["rate"])


def _audio(file: IO[bytes], options: dict[str, Any]) -> Clip:
    with open_container(file, options) as container:
        if (stream := default_track(container)) is None:
            raise Unreadable("it has no audio")
        track = AudioTrack(stream, options["rate"])
        for packet in container.demux(stream):
            if packet.size:
                track.feed(packet)
                refuse_if_longer(track.seconds, options["max_seconds"])
        audio = track.samples()
    if len(audio) < SHORTEST_AUDIO * options["rate"]:
        raise Unreadable(f"its audio is shorter than {SHORTEST_AUDIO} s")
    window = track.first + np.array([0, len(audio) / options["rate"]])
    return Clip(audio=require_finite(audio), damaged=track.damaged_packets > 0, window=window)


def _span(kind: str, file: IO[bytes], options: dict[str, Any], threads: int) -> Clip:
    """Decode a span of an image, a video or an audio file."""
    span = Span(**options["span"])
    resize = sampling.SpanResizer(span, options.get("patch_size"))
    if span.start is None:
        clip = _image(file, options)
        return replace(clip, frames=resize(np.asarray(clip.frames)).transpose(1, 2, 0))
    file = _playable(file, options)
    with open_container(file, options) as container:
        has_video = any(not one.disposition & av.stream.Disposition.attached_pic for one in container.streams.video)
    if has_video:
        return read_span(kind, file, span, resize, options, threads)
    clip, rate = _audio(file, options), options["rate"]  # a seek in a compressed audio file is only approximate
    return replace(clip, audio=np.asarray(clip.audio)[round(span.start * rate) : round((span.end or 0) * rate)])
