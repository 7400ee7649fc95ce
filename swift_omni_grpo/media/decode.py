"""Turns a job into a clip. Runs in a worker process, which may be killed at any moment."""

import io
import os
from dataclasses import replace
from typing import IO, Any

import av
import numpy as np
import requests
from PIL import Image, ImageOps, UnidentifiedImageError
from qwen_omni_utils import vision_process
from urllib3 import Retry

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import sampling
from swift_omni_grpo.media.audio import AudioTrack, default_track
from swift_omni_grpo.media.display import as_animated_png, as_shown
from swift_omni_grpo.media.job import Clip, Job, Source
from swift_omni_grpo.media.timeline import Timeline, Unreadable, refuse_if_longer, scan
from swift_omni_grpo.media.video_track import FramePicker

_SHORTEST_AUDIO = 0.05  # seconds; less makes no token


def decode(job: Job, threads: int) -> Clip:
    """Decode a job's media. Raise MediaError for anything that is the file's fault."""
    options = job.options
    vars(vision_process).update(options.get("constants", {}))  # such as FPS; a worker serves only this job
    try:
        if job.kind == "frames":
            return _from_images([decode(Job("image", (source,), options), threads) for source in job.sources], options)
        with _open(job.sources[0], options["max_bytes"]) as file:
            if not (size := file.seek(0, os.SEEK_END)):
                raise Unreadable("it is empty")
            _refuse_if_oversized(size, options["max_bytes"])
            file.seek(0)
            if job.kind == "image":
                return _image(file, options)
            return _video(_playable(file, options), options, threads) if job.kind == "video" else _audio(file, options)
    except Unreadable as error:
        raise MediaError(job.name, str(error)) from error
    except (av.FFmpegError, OSError, ValueError, EOFError, SyntaxError) as error:  # requests raises OSErrors
        reason = getattr(error, "strerror", None) or str(error)
        raise MediaError(job.name, f"it cannot be read as {job.kind}: {reason}") from error


def _open(source: Source, limit: int) -> IO[bytes]:
    if source.location is None:
        return io.BytesIO(source.content or b"")
    try:
        return _download(source.location, limit) if source.is_url else open(source.location, "rb")
    except FileNotFoundError:
        raise Unreadable("it does not exist") from None


def _download(url: str, limit: int) -> IO[bytes]:
    file = io.BytesIO()
    with requests.Session() as session:
        retry = Retry(total=3, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        timeout = float(os.environ.get("SWIFT_TIMEOUT", "20"))
        response = session.get(url, stream=True, timeout=timeout if timeout > 0 else None)
        response.raise_for_status()
        _refuse_if_oversized(int(response.headers.get("Content-Length", 0)), limit)
        for chunk in response.iter_content(1 << 20):
            file.write(chunk)
            _refuse_if_oversized(file.tell(), limit)
    return file


def _refuse_if_oversized(size: int, limit: int) -> None:
    if size > limit:
        raise Unreadable(f"it is larger than OMNI_GRPO_MAX_MEDIA_GB, {limit / 1e9:g}")


def _container(file: IO[bytes], options: dict[str, Any]) -> Any:
    file.seek(0)
    # A playlist under a video's name must not make FFmpeg open anything else.
    container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
    refuse_if_longer((container.duration or 0) / 1e6, options["max_seconds"])
    return container


def _refuse_if_larger(width: int, height: int, options: dict[str, Any]) -> None:
    if width * height > options["max_pixels"]:
        megapixels = options["max_pixels"] / 1e6
        raise Unreadable(f"it is {width} x {height}, and OMNI_GRPO_MAX_MEDIA_MEGAPIXELS is {megapixels:g}")


def _image(file: IO[bytes], options: dict[str, Any]) -> Clip:
    Image.MAX_IMAGE_PIXELS = None  # ours applies
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        raise Unreadable("it is not an image") from None
    _refuse_if_larger(image.width, image.height, options)
    if max(image.size) > (ratio := vision_process.MAX_RATIO) * min(image.size):
        raise Unreadable(f"it is {image.width} x {image.height}, and the model takes no sides beyond {ratio} to 1")
    shown, damaged = as_shown(image)
    return Clip(np.asarray(shown), damaged=damaged)


def _playable(file: IO[bytes], options: dict[str, Any]) -> IO[bytes]:
    """Return a file that FFmpeg can decode as a video: a WebP is converted to an animated PNG."""
    if file.read(12)[8:] != b"WEBP":
        return file
    image: Any = Image.open(file)
    _refuse_if_larger(image.width, image.height, options)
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
    return _with_audio(replace(clip, damaged=any(one.damaged for one in clips)), len(frames) / fps, options["rate"])


def _audio(file: IO[bytes], options: dict[str, Any]) -> Clip:
    with _container(file, options) as container:
        if (stream := default_track(container)) is None:
            raise Unreadable("it has no audio")
        track = AudioTrack(stream, options["rate"])
        for packet in container.demux(stream):
            if packet.size:
                track.feed(packet)
                refuse_if_longer(track.seconds, options["max_seconds"])
        audio = track.samples()
    if len(audio) < _SHORTEST_AUDIO * options["rate"]:
        raise Unreadable(f"its audio is shorter than {_SHORTEST_AUDIO} s")
    return Clip(audio=_finite(audio), damaged=track.damaged_packets > 0)


def _video(file: IO[bytes], options: dict[str, Any], threads: int) -> Clip:
    """Index a video's packets, choose its frames, and decode them together with the audio of the same span."""
    request = options["request"]
    with _container(file, options) as container:
        if not container.streams.video:
            raise Unreadable("it has no video track")
        video = container.streams.best("video")
        if video.codec_context is None:
            raise Unreadable("FFmpeg has no decoder for its video track")
        _refuse_if_larger(video.width, video.height, options)
        index = scan(container, video, default_track(container), options["max_seconds"])
        timeline = Timeline.of(index, video)
    numbers, fps, times = sampling.choose(timeline, request)
    length = len(timeline.frames) / timeline.rate
    start = min(max(request.get("video_start") or 0, 0), length)
    end = None if request.get("video_end") is None else min(request["video_end"], length)
    seconds = (length if end is None else end) - start
    wanted = set() if options["backend"] == "decord" else set(numbers)
    resize = sampling.Resizer(len(numbers), request, options["patch_size"])

    # Some streams mark frames as keys that are not enough to start from; those get a second, full pass.
    for skip in (True, False):
        with _container(file, options) as container:
            video, audio = container.streams.best("video"), default_track(container)
            video.thread_type, video.thread_count = "AUTO", threads
            picker = FramePicker(video, index, wanted, resize, skip=skip)
            window = (timeline.origin + start, None if end is None else timeline.origin + end)
            track = AudioTrack(audio, options["rate"], *window) if audio and options["rate"] else None
            for packet in container.demux(video, *([audio] if track else [])):
                if packet.size and packet.stream is video:
                    picker.feed(packet)
                elif packet.size and track:
                    track.feed(packet)
            picker.drain()
            samples = _finite(track.samples(at_least=max(seconds, _SHORTEST_AUDIO))) if track else None
        if picker.complete:
            break
    if wanted and (lost := len(wanted) - len(picker.frames)) >= len(picker.frames):
        raise Unreadable(f"it is damaged: {lost} of the frames to sample do not decode")
    clip = Clip(picker.stack(numbers), fps, times=times) if wanted else _by_decord(file, options)
    damaged = index.damaged or picker.damaged or not picker.complete or bool(track and track.damaged_packets)
    return _with_audio(replace(clip, audio=samples, damaged=damaged), seconds, options["rate"])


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


def _with_audio(clip: Clip, seconds: float, rate: int | None) -> Clip:
    """Return a video's clip with silence in the place of a missing audio track, if a `rate` asks for its audio."""
    if clip.audio is not None or not rate:
        return clip
    silence = np.zeros(round(max(seconds, _SHORTEST_AUDIO) * rate), dtype=np.float32)
    return replace(clip, audio=silence, made_up_audio=True)


def _finite(audio: np.ndarray) -> np.ndarray:
    if not np.isfinite(audio).all():
        raise Unreadable("its audio holds NaN or infinite samples")
    return audio
