"""`omni-grpo convert` on 25,000 and on 250,000 rows: its seconds, and its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import media


def write(kind, folder, count):
    sound = media.wave(folder / "a.wav", 0.05)
    ids, words = (
        [f"u{number}" for number in range(count)],
        [f"these are the words of row {n} " * 4 for n in range(count)],
    )
    path = folder / f"rows.{kind}"
    if kind == "parquet":
        clips = [{"bytes": Path(sound).read_bytes(), "path": "a.wav"}] * count
        pq.write_table(pa.table({"id": ids, "audio": clips, "sentence": words}), path, row_group_size=1000)
    elif kind == "json":
        path.write_text(json.dumps([{"id": a, "audio": sound, "sentence": b} for a, b in zip(ids, words, strict=True)]))
    elif kind == "csv":
        path.write_text("id,audio,sentence\n" + "".join(f"{a},{sound},{b}\n" for a, b in zip(ids, words, strict=True)))
    else:
        (folder / "wav.scp").write_text("".join(f"{a} {sound}\n" for a in ids))
        (folder / "text").write_text("".join(f"{a} {b}\n" for a, b in zip(ids, words, strict=True)))
        return folder
    return path


def measure(kind, count):
    """The child reads its own peak: the kernel's figure for it would begin at this process's size."""
    peak = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    program = [sys.executable, "-c", f"{peak}; from swift_omni_grpo.cli import app; app()"]
    with tempfile.TemporaryDirectory() as folder:
        source, started = write(kind, Path(folder), count), time.monotonic()
        said = subprocess.check_output([*program, "convert", source, "-o", Path(folder, "out.jsonl")], text=True)
        assert f"Wrote {count} rows" in said
        return f"{time.monotonic() - started:.1f} s, {int(said.split()[-1]) / 1024:.0f} MB"


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    print("| Source | 25,000 rows | 250,000 rows |\n|---|---|---|")
    for kind in ("json", "csv", "parquet", "kaldi"):
        print(f"| {kind} | {measure(kind, 25_000)} | {measure(kind, 250_000)} |", flush=True)
