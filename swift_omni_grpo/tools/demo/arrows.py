"""Draws the vision demo's task: which way does an arrow point?"""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Which way does the arrow point? Answer up, down, left or right."
_LABELS = ("right", "down", "left", "up")  # by quarter turns, clockwise
_OUTLINE = ((-1, -0.2), (0.2, -0.2), (0.2, -0.55), (1, 0), (0.2, 0.55), (0.2, 0.2), (-1, 0.2))
_SIDE = 256


def write_arrows(folder: Path, name: str, count: int) -> Path:
    """Write `count` images, equally many of each label, and return the file of their rows. `name` seeds them."""
    draw, path = random.Random(name), folder / f"{name}.jsonl"
    (folder / name).mkdir(parents=True)
    with path.open("w") as file:
        for index in range(count):
            _arrow(index % 4, draw).save(image := folder / name / f"{index}.png")
            messages = [{"role": "user", "content": f"<image>{QUESTION}"}]
            print(json.dumps({"messages": messages, "images": [str(image)], "solution": _LABELS[index % 4]}), file=file)
    return path


def _arrow(turns: int, draw: random.Random) -> Image.Image:
    """Draw an arrow that is `turns` quarter turns clockwise from right, with random colours, size, place and tilt."""
    light, dark = (tuple(draw.randint(*span) for _ in range(3)) for span in ((200, 255), (0, 150)))
    angle, size = turns * math.pi / 2 + draw.uniform(-0.15, 0.15), draw.uniform(50, 90)
    centre = complex(draw.uniform(100, 156), draw.uniform(100, 156))
    corners = [centre + size * complex(*corner) * complex(math.cos(angle), math.sin(angle)) for corner in _OUTLINE]
    image = Image.new("RGB", (_SIDE, _SIDE), light)
    ImageDraw.Draw(image).polygon([(corner.real, corner.imag) for corner in corners], fill=dark)
    return image
