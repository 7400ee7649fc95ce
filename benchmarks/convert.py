"""Measures the CPU seconds and the peak memory of `omni-grpo convert`, on each kind of source at two sizes."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import media

KINDS = ("json", "csv", "parquet", "kaldi", "choices", "numbers")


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
    elif kind in ("choices", "numbers"):
        rows = (
            {"id": a, "audio": sound, "question": b, "answer": n}
            | ({"options": [f"option {n + k}" for k in range(4)], "answer": n % 4} if kind == "choices" else {})
            for n, (a, b) in enumerate(zip(ids, words, strict=True))
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        (folder / "wav.scp").write_text("".join(f"{a} {sound}\n" for a in ids))
        (folder / "text").write_text("".join(f"{a} {b}\n" for a, b in zip(ids, words, strict=True)))
        return folder
    return path


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(kind, count, checkouts):
    """Return each checkout's figures. The child reads its own peak, since the kernel's includes this process's size."""
    peak = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    program = [sys.executable, "-c", f"{peak}; from swift_omni_grpo.cli import app; app()"]
    with tempfile.TemporaryDirectory() as folder:
        source, figures = write(kind, Path(folder), count), []
        command = [*program, "convert", source, "-o", output := Path(folder, "out.jsonl")]
        for checkout in checkouts:
            started, said = cpu_seconds(), subprocess.check_output(command, text=True, cwd=checkout)
            output.unlink()
            assert f"Wrote {count} rows" in said
            figures.append(f"{cpu_seconds() - started:.2f} s, {int(said.split()[-1]) / 1024:.0f} MB")
        return " against ".join(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", help="folders of other checkouts, to measure in turns with this one")
    parser.add_argument("--rows", nargs="+", type=int, default=[25_000, 250_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    checkouts = [Path(__file__).parents[1], *args.others]
    print("| Source |", " | ".join(f"{count:,} rows" for count in args.rows), "|")
    print("|---" * (1 + len(args.rows)) + "|")
    for kind in args.kinds:
        print(f"| {kind} |", " | ".join(measure(kind, count, checkouts) for count in args.rows), "|", flush=True)
