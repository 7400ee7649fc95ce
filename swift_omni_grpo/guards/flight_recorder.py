"""Enables and dumps NCCL's flight recorder, which keeps the last collectives of each rank."""

import os
import tempfile
import time
from pathlib import Path

_PIPE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_DUMP = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")  # torch's present name, and its older one
_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def enable() -> None:
    """Turn the flight recorder on, keeping the user's own settings. Call it before the process group exists."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")
    folder = Path(tempfile.mkdtemp(prefix="omni-grpo-nccl-"))
    for names, value in ((_SIZE, "2000"), (_DUMP, str(folder / "trace-")), ((_PIPE,), str(folder / "dump-"))):
        if not any(name in os.environ for name in names):
            os.environ[names[0]] = value


def dump(rank: int, folder: Path, patience: float = 3) -> None:
    """Have torch write this rank's record, and copy it to `folder`. A C++ thread does it, so no GIL is needed."""
    prefix = next((os.environ[name] for name in _DUMP if name in os.environ), None)
    if prefix is None or _PIPE not in os.environ:
        return
    trace, target = Path(f"{prefix}{rank}"), folder / f"nccl-trace-{rank}"
    try:
        pipe = os.open(f"{os.environ[_PIPE]}{rank}.pipe", os.O_WRONLY | os.O_NONBLOCK)
        os.write(pipe, b"1\n")
        os.close(pipe)
        time.sleep(patience)
        target.write_bytes(trace.read_bytes())
    except OSError as error:
        target.with_suffix(".txt").write_text(f"torch wrote no flight record: {error}\n")
