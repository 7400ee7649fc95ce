"""Writes small H.264 and AAC files with PyAV, which needs no ffmpeg program."""

from pathlib import Path

import av
import numpy as np


def tone(pitch: float, seconds: float, rate: int = 16000) -> np.ndarray:
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_clip(path: Path, frames: np.ndarray, fps: int, sound: np.ndarray | None, rate: int = 16000) -> None:
    """`frames` is uint8 (time, height, width, RGB); `sound` is mono float32."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("libx264", rate=fps, options={"preset": "ultrafast"})
        picture.height, picture.width = frames.shape[1:3]
        picture.pix_fmt = "yuv420p"
        if sound is not None:
            track = container.add_stream("aac", rate=rate, layout="mono")
            samples = av.AudioFrame.from_ndarray(sound[None], format="fltp", layout="mono")
            samples.sample_rate, samples.pts = rate, 0
            container.mux([*track.encode(samples), *track.encode(None)])
        for frame in frames:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(picture.encode(None))
