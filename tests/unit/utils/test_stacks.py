"""Reading the stacks of real processes."""

import contextlib
import subprocess
import sys

import pytest

from swift_omni_grpo.utils.stacks import read_stacks

pytestmark = pytest.mark.waits

PROCESS = """
import ctypes, os, sys, threading, time
from swift_omni_grpo.utils.stacks import answer_stack_requests
answer_stack_requests()
"""


@contextlib.contextmanager
def running(body):
    """The body prints the id of the process to read, once that is ready."""
    command = [sys.executable, "-c", PROCESS + body]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def test_a_process_whose_threads_are_running_survives():
    """Frames that come and go crash a signal handler that walks them."""
    body = """
def churn(depth): return depth and churn(depth - 1)
def work():
    while True: churn(900)
threading.Thread(target=work, daemon=True).start()
print(os.getpid(), flush=True); sys.stdin.read()
"""
    with running(body) as (process, pid):
        for doomed in (False, True) * 4:
            assert "in <module>" in read_stacks(pid, doomed=doomed)
        assert process.poll() is None


def test_only_a_doomed_process_is_signalled_when_a_thread_holds_the_gil():
    body = """
def greedy_decoder():
    libc, ready = ctypes.PyDLL(None), b"%d\\n" % os.getpid()
    libc.write(1, ready, len(ready)); libc.sleep(99)
    os._exit(7)  # a signal has ended the sleep
greedy_decoder()
"""
    with running(body) as (process, pid):
        assert "holds the GIL" in read_stacks(pid)
        assert process.poll() is None
        assert "greedy_decoder" in read_stacks(pid, doomed=True)


def test_a_forked_process_gives_its_own_stacks():
    body = """
def child(): answer_stack_requests(); print(os.getpid(), flush=True); sys.stdin.read()
def parent(): os.wait()
parent() if os.fork() else child()
"""
    with running(body) as (_, pid):
        stacks = read_stacks(pid)
    assert "in child" in stacks and "in parent" not in stacks
