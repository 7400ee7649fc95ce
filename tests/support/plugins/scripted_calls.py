"""Tools for tests, and a way to have a miniature call them: each of its letters is read as a call.

Only the text is changed. The tokens, and so the log-probs, are the model's own.
"""

import json
import time

import numpy as np
from PIL import Image

from swift_omni_grpo import tool
from swift_omni_grpo.utils.upstream import wrap


@tool
def paint(side: int, *, solution: str):
    """Paint a square, and hum."""
    return [f"<image> {solution}", Image.new("RGB", (side, side), "red"), (np.sin(np.arange(40_000) / 9) / 2, 16000)]


@tool
def crash():
    """Fail."""
    raise OSError("/secret/place is gone")


@tool
def hang():
    """Never return."""
    time.sleep(600)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLS = {
    "A": call("watch", start=0.5, end=1.5),
    "B": call("listen", start=0.25, end=1) + call("zoom", box=[0, 0, 500, 400], time=1),
    "C": call("paint", side=64) + call("crash"),
    "D": call("watch", start=50, end=60) + "<tool_call>{",
}


@wrap("swift_omni_grpo.tool_use.toolbox:Toolbox.answer")
def _(original, toolbox, text, turn):
    return original(toolbox, CALLS.get(text[:1], text), turn)
