"""Real processes under real watchdogs, without the host: a rank here is a few lines of Python."""

import json
import subprocess
import sys
import tempfile
import textwrap

import pytest

from swift_omni_grpo.guards.stall import RankState, verdict

pytestmark = pytest.mark.waits

RANK = """
import ctypes, os, pathlib, psutil, signal, subprocess, sys, time
from swift_omni_grpo.guards.stall import MonitorConfig
from swift_omni_grpo.guards.watchdog import Watchdog

class Store:
    "The part of torch's store that the watchdog uses, on files, to spare each test the import of torch."
    path = lambda self, key: memory / key.replace("/", "-")
    clone = lambda self: self
    check = lambda self, keys: all(self.path(key).exists() for key in keys)
    multi_get = lambda self, keys: [self.path(key).read_text() for key in keys]
    def set(self, key, value):
        (draft := memory / f"draft{rank}").write_text(value)
        draft.rename(self.path(key))

folder, memory, rank, ranks = *map(pathlib.Path, sys.argv[1:3]), *map(int, sys.argv[3:])
dog = Watchdog(rank)
config = MonitorConfig(rank, ranks, os.getpid(), str(folder / "stall"), 1.5, {"setup": 60, "save": 3})
with dog.watching(config, Store() if ranks > 1 else None):
    while psutil.Process(dog._monitor.pid).num_threads() < 2: time.sleep(0.05)  # until it reads
    (memory / f"ready{rank}").touch()
    while len(list(memory.glob("ready*"))) < ranks: time.sleep(0.05)
"""


def run(folder, *bodies):
    # In memory: a busy disk would hold up the heartbeats, which torch's store never does.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        programs = [[sys.executable, "-c", RANK + textwrap.indent(body, "    "), folder, memory] for body in bodies]
        ranks = [
            subprocess.Popen([*program, str(rank), str(len(bodies))], stderr=subprocess.PIPE, text=True)
            for rank, program in enumerate(programs)
        ]
        try:
            said = "".join(rank.communicate(timeout=40)[1] for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()
    return [rank.returncode for rank in ranks], said


def test_a_thread_that_holds_the_gil_is_reported_with_its_stack(tmp_path):
    body = 'dog.enter("decode", 4)\ndef greedy_decoder(): ctypes.PyDLL(None).sleep(99)\nwhile True: greedy_decoder()'
    codes, said = run(tmp_path, body)
    assert codes == [-9]
    assert "Rank 0, in phase decode of step 5, has stopped answering" in said
    assert "greedy_decoder" in (tmp_path / "stall" / "rank-0.txt").read_text()
    event = json.loads((tmp_path / "events.jsonl").read_text())
    assert (event["format"], event["event"], event["stacks"]) == (1, "stall", "stall")


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("os.kill(os.getpid(), signal.SIGSTOP)", "has stopped answering"), ("time.sleep(99)", "is behind")],
)
def test_the_rank_that_is_behind_is_named_and_all_are_ended(tmp_path, fault, finding):
    codes, said = run(
        tmp_path, 'dog.enter("reward"); dog.enter("backward"); time.sleep(99)', f'dog.enter("reward"); {fault}'
    )
    assert codes == [-9, -9]
    assert f"Rank 1, in phase reward of step 1, {finding}" in said
    assert said.count("no rank has made progress") == 1
    assert "Phase backward" in (tmp_path / "stall" / "rank-0.txt").read_text()


def test_a_suspended_job_is_not_taken_for_a_stall(tmp_path):
    body = """
dog.enter("reward"); time.sleep(0.2)
subprocess.Popen(f"sleep 2; kill -CONT {dog._monitor.pid}; sleep 0.2; kill -CONT {os.getpid()}", shell=True)
os.kill(dog._monitor.pid, signal.SIGSTOP); os.kill(os.getpid(), signal.SIGSTOP)
"""
    assert run(tmp_path, body) == ([0], "")


def test_a_rank_that_waits_for_the_store_is_not_called_frozen(tmp_path):
    """Without torchrun, rank 0 hosts the store, which freezes with it."""
    meet = """
dog.enter("reward")
told, tell = set(), dog._tell
dog._tell = lambda states: (tell(states), told.update((state["rank"], state["phase"]) for state in states))[0]
while (1 - rank, "reward") not in told: time.sleep(0.05)  # or the longer deadline of its set-up would hold
"""
    freezes, waits = "os.kill(os.getpid(), signal.SIGSTOP)", "Store.check = lambda *_: time.sleep(99); time.sleep(99)"
    said = run(tmp_path, meet + freezes, meet + waits)[1]
    assert "ended. Rank 0, in phase reward of step 1, has stopped answering" in said


def test_a_rank_may_wait_as_long_as_another_works(tmp_path):
    works = 'dog.enter("rollout")\nfor _ in range(25): dog.tick(); time.sleep(0.2)'
    assert run(tmp_path, works, 'dog.enter("rollout"); time.sleep(5)') == ([0, 0], "")


def test_a_save_is_judged_by_what_it_writes(tmp_path):
    body = """
(checkpoint := folder / "checkpoint").mkdir()
with dog.phase("save", checkpoint):
    for shard in range(3): ctypes.PyDLL(None).sleep(2); (checkpoint / str(shard)).write_text("weights")
"""
    assert run(tmp_path, body) == ([0], "")


def test_within_a_phase_the_count_of_collectives_decides():
    states = [RankState(0, "backward", phases=9, collectives=41), RankState(1, "backward", phases=9, collectives=40)]
    assert verdict(states).startswith("Rank 1, in phase backward")
    states[1].collectives = 41
    assert verdict(states) == "All ranks are in phase backward."
