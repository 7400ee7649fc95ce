"""How long `omni-grpo doctor` takes on a set of short clips:  python -m benchmarks.doctor [ROWS ...]"""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import psutil

from benchmarks.common import FAMILY, clips, print_table, workspace
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.processes import descendants
from tests.support import media
from tests.support.doctor import write_recipe
from tests.support.models import build_test_miniature
from tests.support.runs import ROOT

FEW = 8  # rows: such a run is all start-up
# Nobody waits for a decoder's process, so the kernel adds its time to no parent's. Each notes its own.
NOTE_CPU = """
import os, time
def leave(code, _exit=os._exit):
    with open({path!r}, "a") as file:
        print(os.getpid(), time.process_time(), file=file)
    _exit(code)
os._exit = leave
"""


def write_set(folder, rows, originals):
    """Every row has a file of its own, so every one is decoded."""
    (folder / str(rows)).mkdir()
    paths = [shutil.copy(originals[index % FEW], folder / str(rows) / f"{index}.mp4") for index in range(rows)]
    return media.write_rows(folder / f"{rows}.jsonl", [media.row("<video>Which?", videos=[str(p)]) for p in paths])


def measure(folder, recipe):
    """Seconds on the clock, and CPU seconds of all the doctor's processes."""
    notes = folder / "cpu.txt"
    notes.write_text("")
    (folder / "sitecustomize.py").write_text(NOTE_CPU.format(path=str(notes)))
    env = recipes.clean_environment() | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}
    start, used = time.monotonic(), {}
    doctor = subprocess.Popen([sys.executable, "-m", "swift_omni_grpo", "doctor", recipe], env=env, stdout=sys.stderr)
    while doctor.poll() is None:
        for process in descendants(os.getpid()):
            with contextlib.suppress(psutil.NoSuchProcess):
                used[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.25)
    assert doctor.returncode == 0
    used |= {int(pid): float(seconds) for pid, seconds in map(str.split, notes.read_text().splitlines())}
    return time.monotonic() - start, sum(used.values())


def main():
    folder = workspace("doctor")
    model = build_test_miniature(FAMILY, folder / "model")
    originals = [row["videos"][0] for row in clips(folder, FEW, seconds=2, size=(128, 128))]
    found = {}
    for rows in (FEW, *map(int, sys.argv[1:] or (1000, 10000))):
        found[rows] = measure(folder, write_recipe(folder, model, FAMILY, write_set(folder, rows, originals)))
    clock, cpu = found.pop(FEW)
    table = [[f"{rows:,}", f"{seconds - clock:.0f}", f"{used - cpu:.0f}"] for rows, (seconds, used) in found.items()]
    print_table(["Rows", "Seconds", "CPU seconds"], [["Start-up", f"{clock:.0f}", f"{cpu:.0f}"], *table])


if __name__ == "__main__":
    main()
