"""The channel that carries weights from the trainer to vLLM's workers: NCCL on accelerators, gloo on a CPU."""

import ipaddress
import math
import socket
from concurrent.futures import wait
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from swift_omni_grpo.errors import ConfigError, DeadlineExceeded, ServerFault, UpstreamError
from swift_omni_grpo.utils.deadline import in_background, within
from swift_omni_grpo.utils.ports import listen
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from vllm.distributed.utils import StatelessProcessGroup

_GRACE = 2.0  # lets the library's own timeout speak first, since that one also frees its thread
_ABORT = 6.0


class CollectiveStuck(ServerFault):
    """A collective survived its abort. Its device is of no further use to this process."""


def rendezvous(host: str, port: int, rank: int, world_size: int, timeout: float) -> Any:
    """Return a vLLM `StatelessProcessGroup` for the sync. Rank 0 listens on the port, and the others connect."""
    create = resolve("vllm.distributed.utils:StatelessProcessGroup").create
    if rank:
        return create(host, port, rank, world_size, store_timeout=math.ceil(timeout))
    with listen(host, port, "End the process that holds it") as listener:
        return create(host, port, rank, world_size, store_timeout=math.ceil(timeout), listen_socket=listener)


class Link:
    """A broadcast group of vLLM's workers and the trainer, which has the last rank and is the only sender."""

    def __init__(self, host: str, port: int, rank: int, world_size: int, device: torch.device, timeout: float) -> None:
        self.device = device = torch.empty(0, device=device).device  # with its index, which vLLM compares
        self._source = world_size - 1

        def connect() -> _Gloo | _Nccl:
            group = rendezvous(host, port, rank, world_size, timeout)
            return _Gloo(group, host, timeout) if device.type == "cpu" else _Nccl(group, device)

        what = f"The handshake on the sync port {host}:{port}"
        try:
            self._transport: _Gloo | _Nccl | None = within(timeout + _GRACE, what, connect)
        except (RuntimeError, OSError, ConfigError, DeadlineExceeded) as error:
            raise ServerFault(
                f"{what} failed: {error}. That port must be free on the server and open to the trainer; "
                "choose another with --vllm_server_group_port."
            ) from error

    def broadcast(self, buffer: torch.Tensor, timeout: float) -> None:
        """Send or receive `buffer`. On a timeout or an error, close the link and raise."""
        transport = self._transport
        if transport is None:
            raise ServerFault("The weight link is closed")
        transport.after_pending_work()
        future = in_background(lambda: transport.broadcast(buffer, self._source, timeout), "broadcast")
        if not wait([future], timeout + _GRACE).done:
            self.close()
            problem = f"A broadcast of {buffer.nbytes} bytes did not finish in {timeout:g} s (OMNI_GRPO_SYNC_TIMEOUT)"
            if not wait([future], _ABORT).done:
                raise CollectiveStuck(f"{problem}, and could not be aborted")
            raise DeadlineExceeded(f"{problem}, and was aborted")
        if error := future.exception():
            self.close()
            raise ServerFault(f"The weight link broke during a broadcast: {error}") from error

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()


class _Gloo:
    def __init__(self, group: "StatelessProcessGroup", host: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        store = dist.PrefixStore("weights", group.store)
        if _is_loopback(host):  # gloo would otherwise listen on the address of the host name
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=host)], timedelta(seconds=timeout)
            self._group = gloo(store, group.rank, group.world_size, options)
        else:
            self._group = gloo(store, group.rank, group.world_size, timedelta(seconds=timeout))

    def after_pending_work(self) -> None:
        """Do nothing, since a CPU has no queued work to wait for."""

    def broadcast(self, buffer: torch.Tensor, source: int, timeout: float) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, timedelta(seconds=timeout)
        self._group.broadcast([buffer], options).wait()

    def abort(self) -> None:
        group, self._group = self._group, None  # a traceback may keep this object; the store's port must go
        group.abort()


class _Nccl:
    def __init__(self, group: "StatelessProcessGroup", device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        # ms-swift's name for it also stands for the Ascend and Kunlun equivalents.
        communicator = resolve("swift.rlhf_trainers.vllm_client:PyNcclCommunicator")
        with self._module.device(device):  # a new thread starts on device 0
            self._communicator = communicator(group, device=device)
            self._stream = self._module.Stream()  # so that a stuck broadcast blocks no other kernel
        if self._communicator.disabled:
            raise UpstreamError(
                "vLLM could not load NCCL, and its communicator would silently send nothing. "
                "Unset VLLM_DISABLE_PYNCCL, or point VLLM_NCCL_SO_PATH at libnccl."
            )

    def after_pending_work(self) -> None:
        self._stream.wait_stream(self._module.current_stream(self._device))

    def broadcast(self, buffer: torch.Tensor, source: int, timeout: float) -> None:
        with self._module.device(self._device):
            self._communicator.broadcast(buffer, src=source, stream=self._stream)
            self._stream.synchronize()

    def abort(self) -> None:
        abort_communicator(self._communicator)


def abort_communicator(communicator: object) -> None:
    """Abort a communicator if it has a `destroy` method, which other vendors' classes lack.

    vLLM's `destroy` calls ncclCommAbort, on a thread with a deadline.
    """
    if hasattr(communicator, "destroy"):
        communicator.destroy()


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
