"""The fault table: each fault, injected into real processes of stock ms-swift and of the plugin.

Arguments, if any, select faults by a word of their names, and columns as --stock, --plugin, --megatron, --overlap or
--stale.
"""

import contextlib
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime

from benchmarks.common import FAMILY, clips, print_table, start_server, start_trainer, workspace
from swift_omni_grpo.utils.processes import is_alive, kill_all
from tests.support import media
from tests.support.megatron import TP_EP, MegatronTrainer
from tests.support.models import build_test_miniature
from tests.support.proxy import Proxy
from tests.support.runs import GAP, PROCESSES_AS_ON_A_GPU, read_lines
from tests.support.warm import warm_command

DEADLINE = 10
WATCHDOG = 25  # what the default comes to with that deadline
COLUMNS = {"stock": "Stock", "plugin": "With the plugin", "megatron": "With the plugin, under Megatron"}
COLUMNS |= {"overlap": "With overlap", "stale": "With --async_generate"}
# With overlap a step has two micro-batches, each of one group.
MODES = {
    "overlap": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    "stale": {"async_generate": True},
}
HANG = 60  # without a sign of life
ENV = {"OMNI_GRPO_STALL_TIMEOUT": DEADLINE, "OMNI_GRPO_SYNC_TIMEOUT": DEADLINE, "SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE": 1}
# Outlives the trainer, so that what the trainer leaves behind can be counted.
WITNESS = ["sh", "-c", '"$@"; echo $? > exit-code; exec sleep 3600', "sh"]
TILDE = 93


@dataclass
class Fault:
    name: str
    inject: Callable = lambda server, run, proxy: None  # called between steps 1 and 2
    second_prompt: str | None = None
    flags: dict = field(default_factory=dict)
    deadline: int = DEADLINE
    spoils_stock_server: bool = True
    second_video: bytes | None = None


def kill_server(server, run, proxy):
    kill_all([server.front(), *server.front().children(recursive=True)])


FAULTS = [
    Fault("Overlong prompt", second_prompt="Long " * 500, spoils_stock_server=False),
    Fault("Bad file", second_video=b"<html>403 Forbidden</html>", spoils_stock_server=False),
    Fault("Infinite reward", lambda s, r, p: r.inject("infinite-reward-rank-0-step-2")),
    Fault("Non-finite gradient", lambda s, r, p: r.inject("pass-rank-0-step-2", "infinite gradient")),
    Fault("Connection silently dropped", lambda s, r, p: p.drop_silently(), spoils_stock_server=False),
    Fault(
        "One rank frozen",
        lambda s, r, p: r.inject("reward-rank-1-step-2", "freeze"),
        flags={"ranks": 2},
        deadline=WATCHDOG,
        spoils_stock_server=False,
    ),
    Fault("One request never finishes", lambda s, r, p: s.inject("never-admit", TILDE), second_prompt="Stuck ~"),
    Fault("Sync port closed"),
    Fault("Trainer killed in mid-sync", lambda s, r, p: r.inject("mid-sync", "kill")),
    Fault("Worker frozen in generation", lambda s, r, p: s.inject("generate", "freeze")),
    Fault("Worker killed in generation", lambda s, r, p: s.inject("generate", "kill")),
    Fault("Worker frozen in mid-sync", lambda s, r, p: s.inject("load", "freeze")),
    Fault("Worker killed in mid-sync", lambda s, r, p: s.inject("load", "kill")),
    Fault("Whole server killed", kill_server),
]


def ended(run):
    path = run.folder / "exit-code"
    return path.exists() and path.read_text().strip()


def await_end(run, patience):
    """The exit code, or None after `patience` seconds in which the log has not grown."""
    size, grew = -1, time.time()
    while not ended(run) and time.time() - grew < patience:
        if size != (size := len(re.sub(r".*(socket\.cpp|TCPStore|frame #).*\n?", "", run.log).strip())):
            grew = time.time()
        time.sleep(0.2)
    return ended(run) or None


def last_error(run):
    lines = re.findall(r"^(?:\[rank\d\]: )?([\w.]*(?:Error|Exception|Failed|Fault|Exceeded): .*)", run.log, re.M)
    lines = [line for line in lines if "ChildFailedError" not in line]  # torchrun's, after a rank's own
    return lines[-1][:130].replace("|", "/") if lines else "no message"


def try_fault(fault, server, folder, good, side):
    folder.mkdir(parents=True)
    stock = side == "stock"
    second = media.row(fault.second_prompt) if fault.second_prompt else good[2]
    if fault.second_video:
        (folder / "bad.mp4").write_bytes(fault.second_video)
        second = media.row("<video>Which?", videos=[str(folder / "bad.mp4")])
    place = 4 if side == "stale" else 2  # in the first rollout that is sampled after step 1's rewards
    rows = media.write_rows(folder / "rows.jsonl", [*good[:place], second, *good[place + 1 :]])
    host = "127.0.0.2" if fault.name == "Sync port closed" else "127.0.0.1"  # only HTTP is forwarded there
    with Proxy(server.ready().port, host) as proxy, contextlib.ExitStack() as stack:
        flags = {"vllm_server_host": host, "vllm_server_port": proxy.port, "env": ENV, **fault.flags}
        flags |= {"dataset_shuffle": False, "train_dataloader_shuffle": False} | MODES.get(side, {})
        if "ranks" in flags:
            flags |= TP_EP if side == "megatron" else {"per_device_train_batch_size": 2}

        def start(name):
            if side == "megatron":
                command = [*WITNESS, *warm_command("rlhf", program="megatron")]
                return stack.enter_context(MegatronTrainer.on(server, folder / name, rows, command=command, **flags))
            return stack.enter_context(start_trainer(server, folder / name, rows, stock=stock, prefix=WITNESS, **flags))

        run, old = start("trainer"), [server.front(), *server.front().children(recursive=True)]
        if host == "127.0.0.1":
            run.pause_after_rollout(1)
            with run.paused():
                fault.inject(server, run, proxy)
        else:
            while "Start connecting" not in run.log:
                time.sleep(0.1)
        began = time.time()
        code = await_end(run, HANG if stock else 300)
        if fault.name.startswith("Trainer killed"):
            run = start("second trainer")
            code = await_end(run, HANG)
        took = time.time() - began
        server.disarm("never-admit")
        if code is None:
            return f"**Hangs**; `/health` gives {server.health() or 'no answer'}"
        time.sleep(3)
        orphans = [p for p in run.child.members() if p.name() != "sleep"]
        if not stock and not is_alive(old[0]):  # it was restarted
            orphans += filter(is_alive, old)
        return outcome(fault, run, code, began, took, stock) + (f" **{len(orphans)} orphans**" if orphans else "")


def largest_gap(run):
    """Stale samples differ from the policy by design, so their runs have only the mismatch check's fresh ones."""
    if "omni/staleness" in run.steps[0]:  # where a fault also takes a step's fresh samples
        return max(step["omni/logprob_gap"] for step in run.steps if "omni/logprob_gap" in step)
    return max(run.column("omni/logprob_gap") + run.column(GAP))


def outcome(fault, run, code, began, took, stock):
    events = [event for event in read_lines(run.output / "omni_grpo" / "events.jsonl") if "cause" in event]
    events += [record | {"cause": f"Quarantined: {record['reason']}"} for record in run.quarantined]
    noticed = datetime.fromisoformat(events[0]["time"]).timestamp() - began if events else None
    cause = (
        re.sub(r"the server at \S+:? | \(pid \d+\)|\n.*", "", events[0]["cause"]).replace("|", "/") if events else ""
    )
    if code != "0":
        late = " **late**" if not stock and took > fault.deadline + 15 else ""
        return f"Exits in {took:.0f} s{late}: `{cause or last_error(run)}`"
    if stock:
        return f"Finishes; gap {max(run.column(GAP)):.0e}; gradient norms {run.column('grad_norm')}"
    assert run.step_numbers == [1, 2, 3] and largest_gap(run) <= 1e-4
    if not run.events("skipped_step"):
        run.assert_gradients()
        assert max(run.column("grad_norm")) > 0
    if noticed is None:
        return f"Goes on; gap {largest_gap(run):.0e}"
    late = " **late**" if noticed > fault.deadline + 15 else ""
    return f"Named in {noticed:.0f} s{late}, recovers; gap {largest_gap(run):.0e}: `{cause[:130]}`"


def column(faults, folder, model, good, side):
    results, server, stock = [], None, side == "stock"
    with contextlib.ExitStack() as stack:
        for index, fault in enumerate(faults):
            if server is None:
                options = {
                    "stock": stock,
                    "supervised": not stock,
                    "env": PROCESSES_AS_ON_A_GPU | {"OMNI_GRPO_MAX_RESTARTS": 9},
                }
                server = stack.enter_context(start_server(folder / f"server-{index}", model, **options))
            results.append(try_fault(fault, server, folder / str(index), good, side))
            print(f"{folder.name}: {fault.name}: {results[-1]}", file=sys.stderr, flush=True)
            if stock and fault.spoils_stock_server:
                server.child.stop()
                server = None
    return results


def main(arguments):
    sides = [side for side in COLUMNS if f"--{side}" in arguments] or list(COLUMNS)
    words = [word.lower() for word in arguments if not word.startswith("--")]
    faults = [fault for fault in FAULTS if not words or any(word in fault.name.lower() for word in words)]
    folder = workspace("faults")
    model, good = build_test_miniature(FAMILY, folder / "model"), clips(folder, 8)
    with ThreadPoolExecutor(2) as pool:
        columns = list(pool.map(lambda side: column(faults, folder / side, model, good, side), sides))
    print_table(["Fault", *map(COLUMNS.get, sides)], zip([fault.name for fault in faults], *columns, strict=True))


if __name__ == "__main__":
    main(sys.argv[1:])
