"""Provides labelled recordings for the speech demo: the user's own, or digits that espeak-ng speaks."""

import io
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from swift_omni_grpo.errors import ConfigError, UpstreamError
from swift_omni_grpo.tools.data.files import length_of

Recordings = list[tuple[Path, str]]

QUESTION = "What is said?"
WINDOW = 10  # the seconds of audio that the model takes
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aiff", ".webm")
_ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029", "en-gb-x-gbclan")
# No held-out voice occurs in training.
_VOICES = {
    "train": ("m1", "m2", "m3", "m5", "m6", "m7", "f1", "f2", "f4", "klatt", "klatt2", "croak"),
    "test": ("m4", "f3", "f5", "klatt3"),
}
_TAKES = 5
_MOST_HELD_OUT = 200
_LAYOUT = "Give a folder with a folder of recordings for each label, or with two such folders named train and test."


def speak_digits(folder: Path) -> Path:
    """Write spoken digits to `folder`, each take with its own accent, speed, pitch and noise, and return the folder."""
    if shutil.which("espeak-ng") is None:
        raise UpstreamError("espeak-ng is not installed. Install it, or give your own recordings with --recordings.")
    draw = np.random.default_rng(0)
    for split, voices in _VOICES.items():
        for word in DIGITS:
            (folder / split / word).mkdir(parents=True)
            for take, voice in enumerate(voices * _TAKES):
                accent, speed, pitch = draw.choice(_ACCENTS), draw.integers(110, 240), draw.integers(20, 80)
                command = ["espeak-ng", "-v", f"{accent}+{voice}", "-s", str(speed), "-p", str(pitch), "--stdout", word]
                said = subprocess.run(command, capture_output=True, check=True)
                audio, rate = soundfile.read(io.BytesIO(said.stdout))
                noise = draw.normal(size=len(audio)) * audio.std() * 10 ** (-draw.uniform(10, 30) / 20)
                soundfile.write(folder / split / word / f"{voice}-{take}.wav", (audio + noise) * 0.7, rate)
    return folder


def split(folder: Path) -> tuple[Recordings, Recordings]:
    """Return the training and the held-out recordings. Without a test folder, a fifth of each label's are held out."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. {_LAYOUT}")
    parts = {child.name.lower(): child for child in folder.iterdir()}
    if {"train", "test"} <= parts.keys():
        train, held_out = _labelled(parts["train"]), _labelled(parts["test"])
    else:
        every = _labelled(folder)
        train, held_out = [item for at, item in enumerate(every) if at % 5], every[::5]
    labels = {label for _, label in train}
    if len(labels) < 2 or len(train) < 16 or not held_out:
        found = f"{len(train)} recordings of {len(labels)} labels to train on, and {len(held_out)} to hold out"
        raise ConfigError(f"{folder} has {found}. The demo needs 16 of two labels or more, and one. {_LAYOUT}")
    if unseen := sorted({label for _, label in held_out} - labels):
        raise ConfigError(f"{folder} has no recording to train on for the label {unseen[0]!r}. Add some, or remove it.")
    return train, random.Random(0).sample(held_out, min(len(held_out), _MOST_HELD_OUT))


def _labelled(folder: Path) -> Recordings:
    """Return the recordings by label, shuffled within each. Hidden files, such as macOS's ._ files, are left out."""
    found: Recordings = []
    for label in sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))):
        files = sorted(
            p for p in label.rglob("*") if p.suffix.lower() in _AUDIO_SUFFIXES and not p.name.startswith(".")
        )
        random.Random(0).shuffle(files)
        found += [(file.resolve(), label.name) for file in files if _fits(file)]
    return found


def _fits(file: Path) -> bool:
    try:
        seconds = length_of(str(file))
    except ValueError:  # the run names it, as it does any unreadable file
        return True
    if seconds > WINDOW:
        print(f"Left out {file}: it lasts {seconds:.1f} s, and the demo's model takes {WINDOW} s.", file=sys.stderr)
    return seconds <= WINDOW
