"""The supervisor, the engine's keeper and the HTTP client, against small real processes that fail on cue."""

import ctypes
import http.server
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, RecoveryFailed, ServerFault
from swift_omni_grpo.rollout.connection import Connection
from swift_omni_grpo.rollout.remote_errors import RemoteError, pack_error
from swift_omni_grpo.server.engine_process import EngineProcess
from swift_omni_grpo.server.supervisor import RESTARTED, supervise
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import Child, is_alive, start_helper
from swift_omni_grpo.utils.stacks import answer_stack_requests
from tests.support.runs import wait_for

pytestmark = pytest.mark.waits


def engine_main(pipe):
    answer_stack_requests()
    pipe.send({"status": "ready"})
    broken = False
    while True:
        call_id, name, _ = pipe.recv()["args"]
        reply = {"id": call_id, "version": None, "result": [] if name == "identify" else name}
        if name == "late":
            pipe.send({"id": call_id - 1, "version": None, "result": "an older call's"})
        elif name == "slow":
            for _ in range(15):
                time.sleep(0.1)
                pipe.send({"id": None, "progress": {"phase": "generate"}})
        elif name == "raise":
            try:
                raise KeyError("w13")
            except KeyError as error:
                reply["error"] = pack_error(error)
        elif name == "cancelled":  # as vLLM reports a worker's death to a call that is under way
            broken, reply["error"] = True, pack_error(Exception("collective_rpc method failed: cancelled"))
        elif name == "ping" and broken:
            reply["error"] = pack_error(Exception("EngineDeadError"))
        elif name == "hog":
            while True:  # the signal that asks for stacks ends a sleep
                ctypes.PyDLL(None).sleep(99)
        elif name in ("freeze", "die"):
            os.kill(os.getpid(), signal.SIGSTOP if name == "freeze" else signal.SIGKILL)
        pipe.send(reply)


@pytest.fixture
def engine():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=engine_main, args=(theirs,))
    process.start()
    theirs.close()
    keeper = EngineProcess("engine 0", process.pid, ours, Settings(stall_timeout=1))
    wait_for(lambda: keeper.ready, 10, "the engine")
    keeper.process = psutil.Process(process.pid)
    yield keeper
    keeper.stop()
    process.join()


def test_a_late_reply_is_not_taken_for_the_next_calls(engine):
    assert engine.submit("late", {}, 5).result(10) == "late"


def test_heartbeats_keep_a_slow_call_alive(engine):
    assert engine.submit("slow", {}, 0.8).result(10) == "slow"


def test_an_error_arrives_with_its_traceback_and_the_engine_goes_on(engine):
    with pytest.raises(RemoteError, match=r"(?s)engine 0: Traceback.*engine_main.*KeyError: 'w13'"):
        engine.submit("raise", {}, 5).result(10)
    assert engine.submit("next", {}, 5).result(10) == "next"


def test_an_ordinary_error_from_an_engine_that_has_died_is_a_fault_to_recover_from(engine):
    with pytest.raises(ServerFault, match=r"(?s)In phase cancelled, engine 0 failed.*cancelled"):
        engine.submit("cancelled", {}, 5).result(10)
    assert engine.failure


@pytest.mark.parametrize(("fault", "cause"), [("freeze", "is stuck"), ("die", "is dead")])
def test_a_failed_engine_fails_every_call_and_is_ended(engine, fault, cause):
    calls = [engine.submit(fault, {}, 1), engine.submit("queued", {}, 60)]
    for call in calls:
        with pytest.raises(ServerFault, match=f"In phase {fault}, engine 0 {cause}"):
            call.result(10)
    wait_for(lambda: not is_alive(engine.process), 10, "its end")
    assert isinstance(engine.submit("later", {}, 1).exception(0), ServerFault)


def test_an_engine_that_holds_the_gil_leaves_its_stacks(engine):
    assert "is stuck" in str(engine.submit("hog", {}, 1).exception(10))
    assert "in engine_main" in engine.stacks()


def test_an_engine_that_freezes_while_idle_is_found(engine):
    engine.process.suspend()
    assert "In phase idle, engine 0 is stuck" in wait_for(lambda: engine.failure, 15, "the failure")


SERVER = """
import http.server, json, os, subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", sys.argv[2]], start_new_session=True)
print(os.environ.get("RESTARTED", "first"), file=open(sys.argv[2], "a"), flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    answers = iter([{"status": "starting"}, {"status": "ok"}, {"status": "failed", "reason": "worker 3 is dead"}])
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(json.dumps(next(self.answers)).encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
""".replace("RESTARTED", RESTARTED)


DOWNLOAD = """
import sys, time
with open(sys.argv[1], "wb", buffering=0) as file:
    for _ in range(20): file.write(bytes(1 << 20)); time.sleep(0.2)
"""


def started_with(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if str(marker) in (p.info["cmdline"] or []) and is_alive(p)]


def test_the_supervisor_restarts_with_back_off_up_to_its_limit_and_leaves_no_orphan(tmp_path):
    port, starts, said = free_port(), tmp_path / "starts", []
    command = [sys.executable, "-c", SERVER, str(port), str(starts)]
    with pytest.raises(RecoveryFailed, match=r"after 2 restarts.*worker 3 is dead"):
        supervise(command, f"http://127.0.0.1:{port}", Settings(max_restarts=2), said.append)
    assert starts.read_text().split() == ["first", "1", "1"]
    assert [line.rpartition(". ")[2] for line in said] == ["Restart 1 of 2 in 1 s.", "Restart 2 of 2 in 2 s."]
    assert not started_with(starts)


def test_a_server_that_never_started_is_not_restarted():
    with pytest.raises(RecoveryFailed, match="did not start: it exited with code 3"):
        supervise([sys.executable, "-c", "exit(3)"], f"http://127.0.0.1:{free_port()}", Settings(), pytest.fail)


def test_a_slow_start_names_its_setting_and_a_download_does_not_count(tmp_path):
    url, settings = f"http://127.0.0.1:{free_port()}", Settings(recovery_timeout=1.5)
    with pytest.raises(RecoveryFailed, match=r"did not start.*1\.5 s \(OMNI_GRPO_RECOVERY_TIMEOUT\)"):
        supervise([sys.executable, "-c", "import time; time.sleep(99)"], url, settings, pytest.fail)
    with pytest.raises(RecoveryFailed, match="exited with code 3"):
        supervise([sys.executable, "-c", f"{DOWNLOAD}\nexit(3)", tmp_path / "weights"], url, settings, pytest.fail)


@pytest.mark.parametrize("downloads", [False, True])
def test_the_same_holds_for_an_engine_under_a_plain_server(downloads, tmp_path):
    ours, _theirs = multiprocessing.Pipe()
    code = f"{DOWNLOAD * downloads}\nimport time; time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "weights"]) as process:
        keeper = EngineProcess("engine 0", process.pid, ours, Settings(recovery_timeout=1.5))
        assert "(OMNI_GRPO_RECOVERY_TIMEOUT)" in wait_for(lambda: keeper.failure, 30, "the deadline")
    assert not downloads or (tmp_path / "weights").stat().st_size == 20 << 20


def test_a_helper_outlives_sigterm_from_its_first_instant():
    with start_helper(
        [sys.executable, "-c", "print(input())"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as helper:
        helper.terminate()
        assert helper.communicate(b"still here\n")[0] == b"still here\n"
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_children_end_when_their_owner_is_killed(tmp_path):
    marker = tmp_path / "marker"
    sleeper = [sys.executable, "-c", "import time; time.sleep(99)", str(marker)]
    code = f"import time; from swift_omni_grpo.utils.processes import Child; Child({sleeper}); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        try:
            wait_for(lambda: len(started_with(marker)) == 2, 20, "the child and its keeper")
        finally:
            owner.kill()
    wait_for(lambda: not started_with(marker), 20, "their end")


def test_a_child_passes_on_its_exit_code():
    with Child([sys.executable, "-c", "exit(7)"]) as child:
        assert child.process.wait(20) == 7


@pytest.fixture
def answering():
    """answering(*replies) serves them in turn: a (code, body), or None to say nothing."""
    servers = []

    def start(*replies):
        script, seen = iter(replies), []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_PUT(self):
                seen.append(self.path.partition("?")[0])
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if (reply := next(script)) is None:
                    return time.sleep(4)
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

            do_GET = do_PUT

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return Connection(f"http://127.0.0.1:{server.server_port}", Settings()), seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_dropped_request_is_repeated_under_the_same_id(answering):
    connection, seen = answering(None, (200, {"overdue": -3}), (200, {"results": [1]}))
    assert connection.call("generate", patience=6) == [1]
    assert len(seen) == 3 and len(set(seen)) == 1


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((404, {}), ConfigError, "runs without swift-omni-grpo"),
        ((401, {}), ConfigError, "OMNI_GRPO_API_KEY"),
        ((410, "restarted"), ServerFault, "restarted"),
        ((200, {"overdue": 60}), DeadlineExceeded, "past its deadline"),
    ],
)
def test_each_bad_answer_has_its_own_error(answering, reply, error, message):
    with pytest.raises(error, match=message):
        answering(reply)[0].call("generate", patience=5)


def test_a_500_is_a_refusal_only_from_a_healthy_server(answering):
    for health, error in ((200, RemoteError), (503, ServerFault)):
        with pytest.raises(error, match="answered 500"):
            answering((500, "no"), (health, {}))[0].call("generate", patience=5)


def test_a_server_that_accepts_and_says_nothing_meets_a_deadline():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(DeadlineExceeded, match="not answered for 1 s"),
    ):
        Connection(f"http://127.0.0.1:{silent.getsockname()[1]}", Settings()).status(patience=1)


def test_a_server_that_is_gone_is_not_waited_for():
    with pytest.raises(ServerFault, match="refuses connections"):
        Connection(f"http://user:secret@127.0.0.1:{free_port()}", Settings()).status(patience=600)
