"""The process that decode workers are forked from. It imports once; each job then gets a fresh, killable child.

multiprocessing's fork server would do, but it is one per program, imports the user's main script again, and is closed
to daemonic processes such as a data loader's workers.
"""

import os
import pickle
import select
import signal
import socket
import sys
import traceback

import torch

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media.decode import decode
from swift_omni_grpo.media.job import to_bytes
from swift_omni_grpo.utils.processes import die_with_parent


def serve(control: socket.socket, owner: int) -> None:
    """Fork a worker for each job that arrives on `control`, until the process `owner` ends or closes it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while os.getppid() == owner:
        if not select.select([control], [], [], 0.5)[0]:
            continue
        message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not message:
            return
        if os.fork() == 0:
            try:
                control.close()
                _work(*descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _work(channel_descriptor: int, memory_descriptor: int) -> None:
    """Decode the job in the shared memory, and overwrite it with the result.

    The socket carries this worker's pid, and then "done" or a traceback.
    """
    die_with_parent()
    channel = socket.socket(fileno=channel_descriptor)
    channel.send(str(os.getpid()).encode())
    try:
        with open(memory_descriptor, "r+b") as memory:
            memory.seek(0)
            job, threads = pickle.load(memory)
            torch.set_num_threads(max(threads // 2, 1))  # the decoder runs beside it
            try:
                result = to_bytes(decode(job, threads))
            except MediaError as error:
                result = to_bytes(error)
            memory.seek(0)
            memory.truncate()
            memory.write(result)
        channel.send(b"done")
    except Exception:
        channel.send(traceback.format_exc().encode()[-8000:])


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
