"""Draws the vision demo's task: which way does an arrow point?"""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from swift_omni_grpo.tools.demo.task import write_rows

QUESTION = "Which way does the arrow point? Answer up, down, left or right."
_LABELS = ("right", "down", "left", "up")  # by quarter turns, clockwise
_OUTLINE = ((-1, -0.2), (0.2, -0.2), (0.2, -0.55), (1, 0), (0.2, 0.55), (0.2, 0.2), (-1, 0.2))
_SIDE = 256


def write_arrows(folder: Path, name: str, count: int) -> Path:
    """Write `count` images, equally many of each label, and return the file of their rows. `name` seeds them."""
    draw = random.Random(name)
    examples = [(folder / name / f"{index}.png", _LABELS[index % 4]) for index in range(count)]
    (folder / name).mkdir(parents=True)
    for image, label in examples:
        _arrow(_LABELS.index(label), draw).save(image)
    return write_rows(folder / f"{name}.jsonl", "image", QUESTION, examples)


def _arrow(turns: int, draw: random.Random) -> Image.Image:
    """Draw an arrow that is `turns` quarter turns clockwise from right, with random colours, size, place and tilt."""
    light, dark = (tuple(draw.randint(*span) for _ in range(3)) for span in ((200, 255), (0, 150)))
    angle, size = turns * math.pi / 2 + draw.uniform(-0.15, 0.15), draw.uniform(50, 90)
    centre = complex(draw.uniform(100, 156), draw.uniform(100, 156))
    corners = [centre + size * complex(*corner) * complex(math.cos(angle), math.sin(angle)) for corner in _OUTLINE]
    image = Image.new("RGB", (_SIDE, _SIDE), light)
    ImageDraw.Draw(image).polygon([(corner.real, corner.imag) for corner in corners], fill=dark)
    return image
