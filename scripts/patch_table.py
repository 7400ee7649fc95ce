"""`python -m scripts.patch_table` writes the table of patches into docs/upstream.md."""

import inspect
import re
from pathlib import Path

from swift_omni_grpo.patches import Patch, every_patch

_HEAD = "| Patch | Fault | Seen in | Can go when |\n|---|---|---|---|\n"


def table() -> str:
    return _HEAD + "".join(map(_row, sorted(every_patch(), key=lambda one: (one.name.startswith("cpu-"), one.name))))


def _row(patch: Patch) -> str:
    fault = " ".join(inspect.getdoc(patch.function).split("\n\n")[0].split())
    thread = f" ([{patch.thread}](https://github.com/{patch.thread.replace('#', '/issues/')}))" if patch.thread else ""
    return f"| `{patch.name}` | {fault}{thread} | {patch.seen_in} | {patch.until} |\n"


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "upstream.md"
    page.write_text(re.sub(rf"{re.escape(_HEAD)}(\|.*\n)*", lambda _: table(), page.read_text()))
