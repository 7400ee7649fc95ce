"""The demo's task: colour by pitch. Either sense alone leaves two of the four answers open."""

import json
from pathlib import Path

import numpy as np

from swift_omni_grpo.demo.clips import tone, write_clip

QUESTION = "<video>Which?"
SECONDS, FPS, SIDE = 0.5, 8, 56
# answer: (the strong colour channel, the range of the pitch in Hz)
CLASSES = {"A": (0, (200, 400)), "B": (0, (2000, 3000)), "C": (2, (200, 400)), "D": (2, (2000, 3000))}


def write_split(folder: Path, name: str, rows: int, seed: int) -> Path:
    """Write `rows` clips, each with its own shade and pitch, and the ms-swift data set that lists them."""
    random = np.random.default_rng(seed)
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    lines = []
    for index in range(rows):
        answer = list(CLASSES)[index % len(CLASSES)]
        channel, pitches = CLASSES[answer]
        colour = random.integers(0, 70, size=3)
        colour[channel] = random.integers(170, 256)
        frames = np.full((round(SECONDS * FPS), SIDE, SIDE, 3), colour, dtype=np.uint8)
        clip = folder / "clips" / f"{name}-{index:03}.mp4"
        write_clip(clip, frames, FPS, tone(random.uniform(*pitches), SECONDS))
        row = {"messages": [{"role": "user", "content": QUESTION}], "videos": [str(clip)], "solution": answer}
        lines.append(json.dumps(row) + "\n")
    path = folder / f"{name}.jsonl"
    path.write_text("".join(lines))
    return path
