"""Makes the tools demo's task and its miniature. Run it as a program, with the demo's folder.

A clip flashes once in each of its four seconds. The prompt has only its first and last frames, whose tint says which
second counts, and the answer is the colour of that second's flash.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from swift.agent_template import agent_template_map

from swift_omni_grpo.media.span import Span
from swift_omni_grpo.tool_use.built_in import TOOLS
from swift_omni_grpo.tools.demo.miniature import build_miniature
from swift_omni_grpo.tools.demo.task import END, write_clip

_FPS, _SIDE = 8, 64
_NEWLINE = "\u010a"  # as a byte-level tokenizer spells it
_COLOURS = np.array([(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 220)])  # A to D, or seconds 0 to 3
_CALLS = [
    "<tool_call>\n" + json.dumps({"name": "watch", "arguments": {"start": at, "end": at + 1}}) + "\n</tool_call>"
    for at in range(4)
]


def _rows(folder: Path, name: str, count: int, seed: int) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Write `count` clips, and yield each one's row with its four flashes. Each second meets each answer as often."""
    random = np.random.default_rng(seed)
    for index in range(count):
        second, answer = index % 4, index // 4 % 4
        flashes = np.insert(random.permutation(np.delete(np.arange(4), answer)), second, answer)
        colours = np.tile(_COLOURS[second], (4, _FPS, 1))
        colours[:, 1:-1] = _COLOURS[flashes, None]
        colours = (colours + random.integers(-25, 26, 3)).astype(np.uint8).reshape(-1, 1, 1, 3)
        write_clip(clip := folder / f"{name}-{index:03}.mp4", np.tile(colours, (1, _SIDE, _SIDE, 1)), _FPS, None)
        row = {"messages": [{"role": "user", "content": "<video>Which?"}], "videos": [str(clip)]}
        yield row | {"solution": "ABCD"[answer], "evidence": [second, second + 1]}, flashes


def _warm_up(row: dict[str, Any], flashes: np.ndarray, system: str) -> Iterator[dict[str, Any]]:
    """Yield examples that name the colour last seen: of each second in turn, and without tools of the tint.

    They teach the form of a call and the colours, but not where to look: most watch the second after the right one.
    With no such habit, a miniature learns to ignore the tint, and GRPO does not undo that in a demo's time.
    """
    for second in [0, 1, 2, 3, *[row["evidence"][1] % 4] * 5]:
        flash = flashes[second]
        span = Span(second, second + 1, frames=4, pixels=_SIDE**2).of(row["videos"][0])
        turns = (
            ("assistant", _CALLS[second]),
            ("tool", f"{second} to {second + 1} s: <video>"),
            ("assistant", "ABCD"[flash]),
        )
        messages = [{"role": "system", "content": system}, *row["messages"]]
        yield {
            "messages": messages + [{"role": role, "content": text} for role, text in turns],
            "videos": [*row["videos"], span],
        }
    tint = {"role": "assistant", "content": "ABCD"[row["evidence"][0]]}
    yield from [{"messages": [*row["messages"], tint], "videos": row["videos"]}] * 2


def main(folder: Path, family: str) -> None:
    """Write the model, and the rows for the warm-up, for GRPO and for the evaluation."""
    system = agent_template_map["hermes"]()._format_tools([TOOLS["watch"].description()], "")
    # Its tokenizer has only bytes, so the four calls and the fixed texts become tokens of their own.
    words = [*_CALLS, *filter(None, system.splitlines()), "<tool_response>", "</tool_response>", _NEWLINE]
    build_miniature(family, folder / "model", favoured=[*"ABCD", END, *words])
    (clips := folder / "data" / "clips").mkdir(parents=True)
    training = list(_rows(clips, "train", 64, seed=1))
    files = {
        "train": [row for row, _ in training],
        "sft": [example for row, flashes in training for example in _warm_up(row, flashes, system)],
        "held_out": [row for row, _ in _rows(clips, "held_out", 64, seed=2)],
    }
    for name, rows in files.items():
        (folder / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
