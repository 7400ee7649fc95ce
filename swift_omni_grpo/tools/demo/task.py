"""Makes the demo's task: clips of a colour and a pitch. Either modality alone leaves two of the four answers open."""

import json
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np

END = "<|im_end|>"  # the token that ends an answer
SECONDS, FPS, SIDE = 0.5, 8, 56
# answer: (the strong colour channel, the range of the pitch in Hz)
CLASSES = {"A": (0, (200, 400)), "B": (0, (2000, 3000)), "C": (2, (200, 400)), "D": (2, (2000, 3000))}


def write_split(folder: Path, name: str, rows: int, seed: int, *, lacking: int = 0) -> Path:
    """Write `rows` clips, each with its own shade and pitch, and the ms-swift data set that lists them.

    The first `lacking` are black, and as many more silent: a model that has never met either may answer at random.
    Those have two right answers, so every solution is then a list.
    """
    random = np.random.default_rng(seed)
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    examples = []
    for index in range(rows):
        answer = list(CLASSES)[index % len(CLASSES)]
        channel, pitches = CLASSES[answer]
        colour = random.integers(0, 70, size=3)
        colour[channel] = random.integers(170, 256)
        is_black, is_silent = index < lacking, lacking <= index < 2 * lacking
        frames = np.full((round(SECONDS * FPS), SIDE, SIDE, 3), 0 if is_black else colour, dtype=np.uint8)
        clip = folder / "clips" / f"{name}-{index:03}.mp4"
        write_clip(clip, frames, FPS, tone(random.uniform(*pitches), SECONDS) * (not is_silent))
        right = [
            letter
            for letter, (its_channel, its_pitches) in CLASSES.items()
            if (is_black or its_channel == channel) and (is_silent or its_pitches == pitches)
        ]
        examples.append((clip, right if lacking else answer))
    return write_rows(folder / f"{name}.jsonl", "video", "Which?", examples)


def write_rows(
    path: Path, kind: str, question: str, examples: Sequence[tuple[Path, object]], *, answered: bool = False
) -> Path:
    """Write an ms-swift data set that asks one question of each (file, solution). `kind` is image, video or audio.

    If `answered`, the solution is also the assistant's turn, for `swift sft`.
    """
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for media, solution in examples:
            turns = [{"role": "user", "content": f"<{kind}>{question}"}, {"role": "assistant", "content": solution}]
            row = {"messages": turns if answered else turns[:1], f"{kind}s": [str(media)], "solution": solution}
            print(json.dumps(row), file=file)
    return path


def tone(pitch: float, seconds: float, rate: int = 16000) -> np.ndarray:
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_clip(path: Path, frames: np.ndarray, fps: int, audio: np.ndarray | None, rate: int = 16000) -> None:
    """Write a video file with PyAV, which needs no ffmpeg program.

    `frames` is uint8 (time, height, width, RGB), and `audio` is mono float32 (samples,).
    """
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=fps, options={"preset": "ultrafast"})
        video.height, video.width = frames.shape[1:3]
        video.pix_fmt = "yuv420p"
        if audio is not None:
            track = container.add_stream("aac", rate=rate, layout="mono")
            samples = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
            samples.sample_rate, samples.pts = rate, 0
            container.mux([*track.encode(samples), *track.encode(None)])
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode(None))
