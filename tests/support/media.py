"""Small media files of every kind that a prompt can hold, and data sets made of them."""

import json
import os
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from swift_omni_grpo.tools.demo.task import tone, write_clip


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def sweep(seconds, rate, seed):
    """A sound that differs at every moment, so that a misplaced audio token shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 40 * seed + 900 * np.sin(time * 3) ** 2) * time)).astype(np.float32)


def clip(path, seconds=1.0, fps=8, size=(64, 64), sound="own", rate=16000, seed=0):
    blocks = noise(seed, round(seconds * fps), size[0] // 16, size[1] // 16, 3)
    track = {"own": sweep(seconds, rate, seed), "shared": tone(440, seconds, rate), None: None}[sound]
    write_clip(path, blocks.repeat(16, 1).repeat(16, 2), fps, track, rate)
    return str(path)


def wave(path, seconds, rate=16000, seed=0):
    soundfile.write(path, sweep(seconds, rate, seed), rate)
    return str(path)


def picture(path, height, width, seed=0):
    Image.fromarray(noise(seed, height, width, 3)).save(path)
    return str(path)


def row(text, solution="A", **media):
    return {"messages": [{"role": "user", "content": text}], **media, "solution": solution}


def every_kind(folder):
    """One row for each kind of input, by name. Videos have sound, which USE_AUDIO_IN_VIDEO may or may not use."""
    wide, tall = picture(folder / "wide.png", 64, 160, 1), picture(folder / "tall.png", 128, 64, 2)
    speech = wave(folder / "speech.wav", 1.37, seed=1)
    plain = clip(folder / "plain.mp4", 3, seed=1)
    odd = clip(folder / "odd-rate.mp4", 4.3, fps=7, size=(64, 96), rate=44100, seed=2)
    twins = [clip(folder / f"twin-{seed}.mp4", 2, sound="shared", seed=seed) for seed in (3, 4)]
    return {
        "text": row("Which letter?"),
        "image": row("<image>Which?", images=[wide]),
        "two images": row("<image> or <image>?", images=[wide, tall]),
        "audio": row("<audio>Which?", audios=[speech]),
        "audio under a second": row("<audio>Which?", audios=[wave(folder / "short.wav", 0.43, seed=2)]),
        "audio at 44.1 kHz": row("<audio>Which?", audios=[wave(folder / "cd.wav", 2.11, 44100, seed=3)]),
        "audio past 30 s": row("<audio>Which?", audios=[wave(folder / "long.wav", 33, 8000, seed=4)]),
        "video": row("<video>Which?", videos=[plain]),
        "video at an odd rate": row("<video>Which?", videos=[odd]),
        "video past the frame cap": row("<video>Which?", videos=[clip(folder / "capped.mp4", 11, fps=5, seed=5)]),
        "short, large video": row("<video>?", videos=[clip(folder / "large.mp4", 0.5, size=(64, 256), seed=6)]),
        "two videos at two rates": row("<video> then <video>?", videos=[odd, plain]),
        "one sound in two videos": row("<video><video>Which?", videos=twins),
        "the same sound again": row("<video>Which?", videos=twins[1:]),
        "audio beside a video": row("<audio><video><audio>?", audios=[speech, speech], videos=[plain]),
        "all three": row("<video>, <image>, <audio>?", videos=[odd], images=[tall], audios=[speech]),
    }


def seen_kinds(kinds, folder):
    """Those of `every_kind` that a model without an audio tower takes, and more."""
    rows = {name: one for name, one in kinds.items() if "audios" not in one and "sound" not in name}
    frames = [picture(folder / f"frame-{seed}.png", 64, 96, seed) for seed in range(5)]
    (video,), (image,) = kinds["video past the frame cap"]["videos"], kinds["image"]["images"]
    return rows | {
        "frames": row("<video>Which?", videos=[frames]),
        "a span": row("<video>Which?", videos=[video], chat_template_kwargs={"video_start": 4.0, "video_end": 9.0}),
        "a video, then an image": row("<video> and <image>?", videos=[video], images=[image]),
    }


def bad_videos(folder):
    """Truncated, empty, HTML under a video's name, missing, and one whose reading never returns."""
    paths = [folder / f"{name}.mp4" for name in ("truncated", "empty", "html", "missing", "never")]
    whole = Path(clip(paths[0], 4)).read_bytes()
    paths[0].write_bytes(whole[: len(whole) // 2])
    paths[1].touch()
    paths[2].write_text("<html>403 Forbidden</html>")
    os.mkfifo(paths[4])
    return list(map(str, paths))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(item) + "\n" for item in rows))
    return path
