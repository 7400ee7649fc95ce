"""Starts `swift` commands by forking a process that has imported the big libraries, which saves 20 s on each.

It holds nothing of ms-swift or of the plugin: those are imported anew by each command, with that command's settings.
The command line is still read by ms-swift's own `cli_main`, and several ranks are still started by torchrun.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

LIBRARIES = (
    "transformers.trainer",
    "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni",
    "transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe",
    "matplotlib.pyplot",
    "modelscope",
    "torch.distributed.run",
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "trl.trainer.grpo_trainer",
)
ADDRESS = "TEST_WARM_SOCKET"
PROGRAMS = {"swift": "swift.cli.main", "megatron": "swift.cli._megatron.main"}


def warm_command(*arguments, program="swift"):
    """In the place of `swift` or `megatron`. Without a warm process it is the plain command."""
    if ADDRESS not in os.environ:
        return [sys.executable, "-m", PROGRAMS[program], *arguments]
    return [sys.executable, "-S", __file__, os.environ[ADDRESS], program, *arguments]


@contextlib.contextmanager
def warm_process(path, env, log):
    """Commands may be started at once: they wait in the socket's queue until the imports are done."""
    from swift_omni_grpo.utils.processes import die_with_parent

    with socket.socket(socket.AF_UNIX) as listener, open(log, "wb") as output:
        listener.bind(str(path))
        listener.listen(16)
        command = [sys.executable, __file__, "--serve", str(listener.fileno())]
        process = subprocess.Popen(
            command, env=env, pass_fds=[listener.fileno()], stdout=output, stderr=output, preexec_fn=die_with_parent
        )
    os.environ[ADDRESS] = str(path)
    with process:
        yield
        process.kill()
    del os.environ[ADDRESS]


def _ask(path, arguments):
    """Stands for the command: it has its output and its exit code, and takes it along when it is ended."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        socket.send_fds(link, [b"!"], [1])
        link.sendall(json.dumps({"arguments": arguments, "env": dict(os.environ), "cwd": os.getcwd()}).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: link.shutdown(socket.SHUT_WR))
        return int(link.makefile().readline() or 1)


def _serve(listener):
    """Returns only in a forked child, with its order."""
    before = dict(os.environ)
    for name in LIBRARIES:
        importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before.items())
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        link, _ = listener.accept()
        if os.fork() == 0:
            break
        link.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, (output,), *_ = socket.recv_fds(link, 1, 1)
    order = json.loads(link.makefile().readline())
    os.setsid()
    ctypes.CDLL(None).prctl(36, 1)  # adopt orphans
    if worker := os.fork():
        _keep(worker, link)
    link.close()
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(set_by_imports | order["env"])
    sys.path += order["env"]["PYTHONPATH"].split(":")
    return order["arguments"]


def _keep(worker, link):
    from swift_omni_grpo.utils.processes import descendants, kill_all

    link.setblocking(False)
    code = None
    while code is None:
        time.sleep(0.05)
        ended, status = os.waitpid(worker, os.WNOHANG)
        with contextlib.suppress(BlockingIOError):
            code = os.waitstatus_to_exitcode(status) if ended else link.recv(1) or -signal.SIGTERM
    kill_all(descendants(os.getpid()), grace=1)
    kill_all(descendants(os.getpid()))  # any that were started meanwhile
    with contextlib.suppress(BrokenPipeError):
        link.sendall(b"%d\n" % (code if code >= 0 else 128 - code))
    os._exit(0)


def _run_here(command):
    """What `cli_main` would hand to a new interpreter."""
    import torch
    from torch.distributed import run

    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if command[1] == "-m":
        run.main(["--start-method", "fork", "--run-path", *command[3:]])
    else:
        sys.argv = command[1:]
        runpy.run_path(command[1], run_name="__main__")
    sys.exit(0)


def _swift(program, *arguments):
    """`cli_main` gets a process of its own, so that the command imports ms-swift with the recipe's ENV and its rank."""
    ours, theirs = multiprocessing.Pipe()
    if not (launcher := os.fork()):
        from swift.cli import main

        def hand_over(command):
            theirs.send((command, dict(os.environ)))
            os._exit(0)

        sys.argv, main.subprocess = [program, *arguments], SimpleNamespace(run=hand_over)
        importlib.import_module(PROGRAMS[program]).cli_main()
    theirs.close()
    command, env = ours.recv()
    os.waitpid(launcher, 0)
    os.environ.update(env)
    _run_here(command)


if __name__ == "__main__":
    if sys.argv[1] != "--serve":
        sys.exit(_ask(sys.argv[1], sys.argv[2:]))
    sys.path[0] = os.getcwd()  # not this folder, whose names would shadow others
    _swift(*_serve(socket.socket(fileno=int(sys.argv[2]))))
