"""A whole step of examples/smolvlm.yaml on the released weights, in stock ms-swift and with the plugin.

Stock gets the plugin's template for SmolVLM. An argument, if any, is the dtype.
"""

import contextlib
import statistics
import sys
import time

import psutil

from benchmarks.common import PLUGINS, STOCK, print_table, workspace
from benchmarks.step import PHASES, seconds_a_step
from swift_omni_grpo.tools.demo.arrows import write_arrows
from tests.support.examples import released_smolvlm
from tests.support.runs import PLUGIN, PROBES

# Two new images a step, with a reward that varies in every group, so that no group is skipped.
FLAGS = {"per_device_train_batch_size": 16, "max_steps": 4, "reward_funcs": ["spread"], "learning_rate": 1e-6}
TIMERS = str(PLUGINS / "timers.py")


def peak_gb(run):
    """The largest sum of the run's processes' proportional set sizes, from start to end."""
    peak = 0
    while run.running:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_full_info().pss for process in run.child.members()))
        time.sleep(0.5)
    run.finish()
    return peak / 1e9


def main(dtype):
    folder = workspace("vision")
    rows, flags = write_arrows(folder, "train", 16), FLAGS | ({"torch_dtype": dtype} if dtype else {})
    ours = released_smolvlm(folder / "plugin", rows, external_plugins=[PROBES, PLUGIN, TIMERS], **flags)
    memory = [peak_gb(ours)]
    stock = released_smolvlm(
        folder / "stock", rows, command=[sys.executable, STOCK], external_plugins=[PROBES, TIMERS], **flags
    )
    memory.insert(0, peak_gb(stock))
    seconds = [seconds_a_step(stock), seconds_a_step(ours)]
    phases = [statistics.median(ours.column(f"omni/seconds/{phase}")[1:]) for phase in PHASES]
    figures = [*seconds, seconds[0] / seconds[1], *memory, *phases]
    header = ["Stock, s a step", "Plugin", "Ratio", "Stock, peak GB", "Plugin", *PHASES]
    print_table(header, [[f"{value:.2f}" for value in figures]])


if __name__ == "__main__":
    main(next(iter(sys.argv[1:]), None))
