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
    source = job.sources[0] if job.sources else Source(job.name)
    try:
        if job.kind == "frames":
            images = []
            for source in job.sources:
                with _open(source, options) as file:
                    images.append(_image(file, options))
            return replace(_from_images([image for image, _ in images], options), damaged=any(d for _, d in images))
        with _open(source, options) as file:
            if job.kind == "image":
                image, damaged = _image(file, options)
                return Clip(np.asarray(image), damaged=damaged)
            return _video(_playable(file, options), options, threads) if job.kind == "video" else _audio(file, options)
    except Unreadable as error:
        raise MediaError(source.name, str(error)) from error
    except (av.FFmpegError, OSError, ValueError, EOFError, SyntaxError, requests.RequestException) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise MediaError(source.name, f"it cannot be read as {job.kind}: {reason}") from error


def _open(source: Source, options: dict[str, Any]) -> IO[bytes]:
    limit = options["max_bytes"]
    file: IO[bytes]
    if source.location is None:
        file, size = io.BytesIO(source.content or b""), len(source.content or b"")
    elif source.is_url:
        file, size = _download(source.location, limit)
    else:
        try:
            file = open(source.location, "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise Unreadable("it does not exist") from None
        size = os.fstat(file.fileno()).st_size
    if not 0 < size <= limit:
        file.close()
        raise Unreadable(f"it is larger than OMNI_GRPO_MAX_MEDIA_GB, {limit / 1e9:g}" if size else "it is empty")
    return file


def _download(url: str, limit: int) -> tuple[IO[bytes], int]:
    file = io.BytesIO()
    with requests.Session() as session:
        retry = Retry(total=3, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        timeout = float(os.environ.get("SWIFT_TIMEOUT", "20"))
        response = session.get(url, stream=True, timeout=timeout if timeout > 0 else None)
        response.raise_for_status()
        if (stated := int(response.headers.get("Content-Length", 0))) > limit:
            return file, stated
        for chunk in response.iter_content(1 << 20):
            if file.write(chunk) and file.tell() > limit:
                break
    size = file.tell()
    file.seek(0)
    return file, size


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


def _image(file: IO[bytes], options: dict[str, Any]) -> tuple[Image.Image, bool]:
    Image.MAX_IMAGE_PIXELS = None  # ours applies
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        raise Unreadable("it is not an image") from None
    _refuse_if_larger(image.width, image.height, options)
    if max(image.size) > (ratio := vision_process.MAX_RATIO) * min(image.size):
        raise Unreadable(f"it is {image.width} x {image.height}, and the model takes no sides beyond {ratio} to 1")
    return as_shown(image)


def _playable(file: IO[bytes], options: dict[str, Any]) -> IO[bytes]:
    """Return a file that FFmpeg can decode as a video: a WebP is converted to an animated PNG."""
    if file.read(12)[8:] != b"WEBP":
        return file
    image: Any = Image.open(file)
    _refuse_if_larger(image.width, image.height, options)
    if 4 * image.width * image.height * image.n_frames > options["max_bytes"]:
        raise Unreadable(f"its {image.n_frames} frames are larger than OMNI_GRPO_MAX_MEDIA_GB")
    return as_animated_png(image)


def _from_images(images: list[Image.Image], options: dict[str, Any]) -> Clip:
    if not images:
        raise Unreadable("it has no frames")
    size = images[0].size  # as a slide show does, each is fitted into the first one's shape
    images = [image if image.size == size else ImageOps.pad(image, size) for image in images]
    request = {**options["request"], "video": images, "sample_fps": vision_process.FPS}
    (frames, source), fps = vision_process.fetch_video(request, options["patch_size"], True, True)
    clip = Clip(frames.byte().numpy(), fps, times=np.divide(source["frames_indices"], source["fps"]))
    return _with_audio(clip, len(frames) / fps, options["rate"])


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


def _streams(container: Any) -> tuple[Any, Any]:
    if not container.streams.video:
        raise Unreadable("it has no video track")
    video = container.streams.best("video")
    if video.codec_context is None:
        raise Unreadable("FFmpeg has no decoder for its video track")
    return video, default_track(container)


def _video(file: IO[bytes], options: dict[str, Any], threads: int) -> Clip:
    request = options["request"]
    with _container(file, options) as container:
        video, audio = _streams(container)
        _refuse_if_larger(video.width, video.height, options)
        index = scan(container, video, audio, options["max_seconds"])
        timeline = Timeline.of(index, video)
    ranks, fps, times = sampling.choose(timeline, request)
    length = len(timeline.frames) / timeline.rate
    start = min(max(request.get("video_start") or 0, 0), length)
    end = None if request.get("video_end") is None else min(request["video_end"], length)
    seconds = (length if end is None else end) - start
    by_decord = options["backend"] == "decord"
    resize = sampling.Resizer(len(ranks), request, options["patch_size"])

    # Some streams mark frames as keys that are not enough to start from; those get a second, full pass.
    for skip in (True, False):
        with _container(file, options) as container:
            video, audio = _streams(container)
            video.thread_type, video.thread_count = "AUTO", threads
            picker = FramePicker(video, index, set() if by_decord else set(ranks), resize, skip=skip)
            window = (timeline.origin + start, None if end is None else timeline.origin + end)
            track = AudioTrack(audio, options["rate"], *window) if audio and options["rate"] else None
            for packet in container.demux(video, *([audio] if track else [])):
                if packet.size and packet.stream is video:
                    if not picker.complete:
                        picker.feed(packet)
                elif packet.size and track:
                    track.feed(packet)
            picker.drain()
            samples = _finite(track.samples(at_least=max(seconds, _SHORTEST_AUDIO))) if track else None
        if picker.complete:
            break
    if not by_decord and (lost := len(set(ranks)) - len(picker.frames)) >= len(picker.frames):
        raise Unreadable(f"it is damaged: {lost} of the frames to sample do not decode")
    clip = _by_decord(file, options) if by_decord else Clip(np.stack(picker.held(ranks)), fps, times=times)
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
