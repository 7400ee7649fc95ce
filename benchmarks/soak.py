"""200 steps with a fault every 40. Fails unless every step ran once, on policy, with flat memory and descriptors.

The argument `overlap` or `stale` runs it in that mode.
"""

import sys

import psutil

from benchmarks.common import FAMILY, clips, print_table, start_server, start_trainer, workspace
from benchmarks.faults import ENV, FAULTS, MODES, largest_gap
from tests.support import media
from tests.support.models import build_test_miniature
from tests.support.proxy import Proxy
from tests.support.runs import PROCESSES_AS_ON_A_GPU

STEPS = 200
SCHEDULE = {
    40: "Worker killed in generation",
    80: "Worker frozen in mid-sync",
    120: "Whole server killed",
    160: "Worker frozen in generation",
    200: "Connection silently dropped",
}
SAMPLED = [10, *(step - 1 for step in SCHEDULE)]


def usage(owner):
    processes = [psutil.Process(owner.child.process.pid), *owner.child.members()]
    return len(processes), sum(p.memory_info().rss for p in processes) >> 20, sum(p.num_fds() for p in processes)


def main(mode):
    folder = workspace("soak")
    model = build_test_miniature(FAMILY, folder / "model", favoured=tuple("ABCD"))
    rows = media.write_rows(folder / "rows.jsonl", clips(folder, 32))
    inject = {fault.name: fault.inject for fault in FAULTS}
    samples = []
    with (
        start_server(folder / "server", model, stock=False, supervised=True, env=PROCESSES_AS_ON_A_GPU) as server,
        Proxy(server.ready().port) as proxy,
    ):
        flags = {"env": ENV, "max_steps": STEPS, "learning_rate": 1e-5, "vllm_server_port": proxy.port}
        with start_trainer(server, folder / "trainer", rows, stock=False, **flags | mode) as run:
            for step in SAMPLED:
                run.pause_after_rollout(step)
            for step in SAMPLED:
                with run.paused():
                    samples.append([step, *usage(run), *usage(server)])
                    if step + 1 in SCHEDULE:
                        inject[SCHEDULE[step + 1]](server, run, proxy)
            run.finish().assert_gradients()
    assert run.step_numbers == list(range(1, STEPS + 1)) and largest_gap(run) <= 1e-4
    assert max(run.column("grad_norm")) > 0
    print_table(
        ["Step", *(f"{side} {what}" for side in ("Trainer", "Server") for what in ("processes", "MB", "descriptors"))],
        samples,
    )
    print(f"{STEPS} steps, {len(run.events('reconnected'))} recoveries, largest gap {largest_gap(run):.0e}")
    for column in range(1, 7):
        assert samples[-1][column] <= 1.05 * samples[1][column] + 2, f"column {column} grows"


if __name__ == "__main__":
    main(MODES[sys.argv[1]] if sys.argv[1:] else {})
