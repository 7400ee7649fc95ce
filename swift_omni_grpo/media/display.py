"""Converts images and a video's frames to what a viewer shows on an ordinary screen: upright, in sRGB, on white."""

import io
from typing import IO, TYPE_CHECKING, Any

import av
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, ImageSequence

from swift_omni_grpo.media.timeline import Unreadable

if TYPE_CHECKING:
    from av.video.stream import VideoStream

_HDR = (16, 18)  # the transfer functions PQ and HLG
_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"  # HDR's reference white stays white

pillow_heif.register_heif_opener()


def as_shown(image: Image.Image) -> tuple[Image.Image, bool]:
    """Return the image in RGB as a viewer shows it, and whether its colour profile was too damaged to use."""
    profile, image = image.info.get("icc_profile"), ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if values.max() <= n), 65535)
        image = Image.fromarray((values * 255 / max(white, values.max())).clip(0).round().astype(np.uint8))
    if image.has_transparency_data:
        image = _on_white(image.convert("RGBA"))
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile and image.mode in ("RGB", "CMYK") else None
        if source and "sRGB" not in ImageCms.getProfileDescription(source):
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image.convert("RGB"), True
    return image.convert("RGB"), False


def _on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def as_animated_png(image: Image.Image) -> IO[bytes]:
    """Convert an animated WebP, which FFmpeg 8 cannot decode, to a PNG with the same pixels and timing."""
    file, frames = io.BytesIO(), ImageSequence.all_frames(image)
    durations = [frame.info.get("duration") or 100 for frame in frames]  # a browser's, for frames that give none
    frames[0].save(file, "PNG", save_all=True, append_images=frames[1:], duration=durations, compress_level=0)
    return file


class Display:
    """Converts frames to (height, width, 3) uint8 RGB, with tone mapping, aspect ratio and rotation applied."""

    def __init__(self, stream: "VideoStream") -> None:
        self._aspect = stream.sample_aspect_ratio or 1
        self._is_hdr = stream.codec_context.color_trc in _HDR
        self._tone_mapper: Any = None

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if self._is_hdr:
            frame = self._tone_mapped(frame)
        width = max(round(frame.width * self._aspect), 1)
        if any(part.is_alpha for part in frame.format.components) or frame.format.has_palette:
            pixels = np.asarray(_on_white(Image.fromarray(frame.to_ndarray(format="rgba", width=width))))
        else:
            pixels = frame.to_ndarray(format="rgb24", width=width)
        if matrix is None:
            return pixels
        # It takes (x, y) to (a x + c y, b x + d y): a turn, a mirror image, or both.
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        pixels, down, across = (pixels.swapaxes(0, 1), b, c) if abs(b) > abs(a) else (pixels, d, a)
        return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]

    def _tone_mapped(self, frame: av.VideoFrame) -> Any:
        if av.library_versions["libswscale"] < (9,):
            raise Unreadable("it is HDR, and tone mapping needs FFmpeg 8. Run: pip install --upgrade av")
        if self._tone_mapper is None:
            graph = self._tone_mapper = av.filter.Graph()
            form = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            source = graph.add("buffer", f"{form}:colorspace={frame.colorspace}:range={frame.color_range}")
            graph.link_nodes(source, graph.add("scale", _SDR), graph.add("format", "rgb24"), graph.add("buffersink"))
        self._tone_mapper.push(frame)
        return self._tone_mapper.pull()
