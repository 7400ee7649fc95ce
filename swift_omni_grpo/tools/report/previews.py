"""Makes the page's frames and audio, from clips that the media engine's killable workers decode."""

import base64
import contextlib
import io
from dataclasses import dataclass, field

import numpy as np
import soundfile
from PIL import Image

from swift_omni_grpo.errors import MediaError, UpstreamError
from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.media.job import Clip, Job
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.report.formatting import duration, figure
from swift_omni_grpo.tools.report.records import spread
from swift_omni_grpo.utils.wording import plural, shorten

_FRAMES = 6
_FRAME_SIDE, _IMAGE_SIDE = 256, 512  # pixels
_SECONDS = 60
_BARS = 96
_AT_ONCE = 4  # a decoded clip may take a gigabyte
_MP3_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass
class Preview:
    """One media item of a sample group, as the page shows it."""

    job: Job
    basis: str  # how near this is to the model's input
    facts: list[str] = field(default_factory=list)
    frames: list[tuple[str, str]] = field(default_factory=list)  # data URI, label
    audio: str = ""  # data URI
    waveform: str = ""  # SVG path
    problem: str = ""

    @property
    def name(self) -> str:
        if not self.job.sources:
            return "<inline data>"
        source = self.job.sources[0]
        return shorten(source.name.partition("?")[0] if source.is_url else source.name, 300)  # a query may hold a key


def fill(previews: list[Preview], settings: Settings, *, fetch_urls: bool) -> None:
    """Decode each preview's media, and fill in its frames and audio, or the reason why it has none."""
    wanted = []
    for preview in previews:
        if not preview.job.sources:
            preview.problem = "it was inside the data set, and is not kept"
        elif not fetch_urls and any(source.is_url for source in preview.job.sources):
            preview.problem = "it is a URL; --fetch-urls downloads it"
        else:
            wanted.append(preview)
    if not wanted:
        return
    engine = MediaEngine(settings)
    with contextlib.closing(engine.pool):
        for start in range(0, len(wanted), _AT_ONCE):
            some = wanted[start : start + _AT_ONCE]
            for preview, future in zip(some, engine.start([preview.job for preview in some]), strict=True):
                try:
                    _show(preview, future.result())
                except UpstreamError as error:
                    preview.problem = shorten(error, 300)


def _show(preview: Preview, clip: Clip | MediaError) -> None:
    if isinstance(clip, MediaError):
        preview.problem = shorten(clip.reason, 300)
        return
    if clip.frames is not None and preview.job.kind == "image":
        preview.facts.append("{1} x {0}".format(*clip.frames.shape))
        preview.frames.append((_jpeg(clip.frames, _IMAGE_SIDE), ""))
    elif clip.frames is not None:
        count, _, height, width = clip.frames.shape
        preview.facts.append(f"{plural(count, 'frame')} of {width} x {height} at {figure(clip.fps)} a second")
        for index in spread(count, _FRAMES):
            time = np.asarray(clip.times)[index] if "span" in preview.job.options else index / clip.fps
            label = f"{time:.{2 if count < 10 * clip.fps else 0}f} s"
            preview.frames.append((_jpeg(clip.frames[index].transpose(1, 2, 0), _FRAME_SIDE), label))
    if clip.made_up_audio:
        preview.facts.append("no audio track")
    elif clip.audio is not None:
        rate = preview.job.options["rate"]
        audio = clip.audio[: _SECONDS * rate].clip(-1, 1)
        cut = f" (the first {_SECONDS} s play)" if len(audio) < len(clip.audio) else ""
        preview.facts.append(f"{duration(len(clip.audio) / rate)} of audio{cut}")
        preview.audio, preview.waveform = _audio(audio, rate), _waveform(audio)


def _jpeg(pixels: np.ndarray, side: int) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=85)
    return data_uri("image/jpeg", file)


def _audio(audio: np.ndarray, rate: int) -> str:
    file, small = io.BytesIO(), rate in _MP3_RATES and "MP3" in soundfile.available_formats()
    soundfile.write(file, audio, rate, format="MP3" if small else "WAV")
    return data_uri("audio/mpeg" if small else "audio/wav", file)


def _waveform(audio: np.ndarray) -> str:
    """Return an SVG path of upright bars in a box of 100 by 100, whose height is full volume."""
    peaks = [max(50 * float(np.abs(part).max(initial=0)), 1) for part in np.array_split(audio, _BARS)]
    return "".join(f"M{100 * (i + 0.5) / _BARS:.1f},{50 - peak:.0f}v{2 * peak:.0f}" for i, peak in enumerate(peaks))


def data_uri(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
