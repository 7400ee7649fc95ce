"""Converts a video's frames to what a player shows on an ordinary screen."""

from typing import TYPE_CHECKING, Any

import av
import numpy as np
from PIL import Image

from swift_omni_grpo.media.images import on_white
from swift_omni_grpo.media.timeline import Unreadable

if TYPE_CHECKING:
    from av.video.stream import VideoStream

_HDR = (16, 18)  # the transfer functions PQ and HLG
_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"  # HDR's reference white stays white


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
            pixels = np.asarray(on_white(Image.fromarray(frame.to_ndarray(format="rgba", width=width))))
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
