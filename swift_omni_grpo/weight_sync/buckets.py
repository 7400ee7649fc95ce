"""Packs tensors into one buffer for a broadcast, with a checksum for each."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch

from swift_omni_grpo.errors import SyncError

Named = tuple[str, torch.Tensor]
_BLOCK = 256  # bytes; tensors start on a block, which suits every dtype


class Entry(TypedDict):
    """Describes one tensor in a bucket's buffer. `start` and `bytes` count bytes."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    bytes: int
    checksum: int


def bucket_bytes() -> int:
    return int(os.environ.get("SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE", "512")) << 20


def split(tensors: Iterable[Named], limit: int) -> Iterator[list[Named]]:
    """Yield consecutive runs of `tensors` of at most `limit` bytes. A larger tensor is a run of its own."""
    run: list[Named] = []
    size = 0
    for name, tensor in tensors:
        if run and size + tensor.nbytes > limit:
            yield run
            run, size = [], 0
        run.append((name, tensor))
        size += tensor.nbytes
    if run:
        yield run


def buffer_size(entries: list[Entry]) -> int:
    """Return the bytes that `entries` take up, in whole blocks."""
    return entries[-1]["start"] + math.ceil(entries[-1]["bytes"] / _BLOCK) * _BLOCK if entries else 0


def pack(tensors: list[Named], device: torch.device) -> tuple[list[Entry], torch.Tensor]:
    """Copy `tensors` into one uint8 buffer of shape (bytes,), and return their entries and the buffer."""
    entries: list[Entry] = []
    for name, tensor in tensors:
        dtype = str(tensor.dtype).removeprefix("torch.")
        start = buffer_size(entries)
        entries.append(
            Entry(name=name, dtype=dtype, shape=[*tensor.shape], start=start, bytes=tensor.nbytes, checksum=0)
        )
    buffer = torch.zeros(buffer_size(entries), dtype=torch.uint8, device=device)
    for (_, tensor), (_, place) in zip(tensors, unpack(entries, buffer), strict=True):
        place.copy_(tensor.detach())
    for entry, checksum in zip(entries, _checksums(entries, buffer), strict=True):
        entry["checksum"] = checksum
    return entries, buffer


def unpack(entries: list[Entry], buffer: torch.Tensor) -> list[Named]:
    """Return the tensors in `buffer`, as views of it."""
    return [
        (e["name"], buffer[e["start"] : e["start"] + e["bytes"]].view(getattr(torch, e["dtype"])).view(e["shape"]))
        for e in entries
    ]


def verify(entries: list[Entry], buffer: torch.Tensor) -> None:
    """Raise SyncError if a tensor in `buffer` does not match its checksum."""
    damaged = [e["name"] for e, got in zip(entries, _checksums(entries, buffer), strict=True) if got != e["checksum"]]
    if damaged:
        raise SyncError(
            f"Checksum mismatch: {listed(damaged)} arrived damaged. "
            "Suspect the network or the memory of a device; resume from the last checkpoint once it is fixed."
        )


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _checksums(entries: list[Entry], buffer: torch.Tensor) -> list[int]:
    """Return each entry's checksum, computed in one pass on the buffer's device.

    It adds up the sums of the tensor's blocks, each times its own odd number, modulo 2**64. An odd factor loses no bit,
    so a change within any one 8-byte word always shows; so do swapped blocks, as a rule.
    """
    blocks = buffer.view(torch.int64).view(-1, _BLOCK // 8).sum(1)
    blocks *= torch.arange(1, 2 * len(blocks), 2, device=buffer.device)
    running = torch.nn.functional.pad(blocks.cumsum(0), (1, 0))
    edges = running[[entry["start"] // _BLOCK for entry in entries] + [len(blocks)]]
    return edges.diff().tolist()
