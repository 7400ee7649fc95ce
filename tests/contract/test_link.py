"""The weight link over real gloo, with both ends in this process."""

import threading
from unittest import mock

import pytest
import torch

from swift_omni_grpo.errors import DeadlineExceeded, ServerFault
from swift_omni_grpo.utils.deadline import in_background
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.weight_sync import link

CPU = torch.device("cpu")


def connect(port):
    worker = in_background(lambda: link.Link("127.0.0.1", port, 0, 2, CPU, 20), "worker")
    return link.Link("127.0.0.1", port, 1, 2, CPU, 20), worker.result(30)


def test_a_port_serves_one_link_after_another():
    port = free_port()
    for value in (1, 2):
        trainer, worker = connect(port)
        arrived = torch.zeros(1000, dtype=torch.uint8)
        receiving = in_background(lambda: worker.broadcast(arrived, 20), "worker")  # noqa: B023
        trainer.broadcast(torch.full_like(arrived, value), 20)
        receiving.result(30)
        assert arrived.eq(value).all()
        trainer.close()
        worker.close()


def test_a_broadcast_that_nobody_sends_ends_at_its_deadline():
    _trainer, worker = connect(free_port())
    with pytest.raises(ServerFault, match="Timed out"):
        worker.broadcast(torch.zeros(8), 0.3)
    with pytest.raises(ServerFault, match="closed"):
        worker.broadcast(torch.zeros(8), 0.3)


@pytest.mark.parametrize(("abort_works", "error"), [(True, DeadlineExceeded), (False, link.CollectiveStuck)])
def test_a_collective_without_a_timeout_of_its_own_is_aborted(abort_works, error, monkeypatch):
    """As NCCL's has none."""
    monkeypatch.setattr(link, "_GRACE", 0)
    monkeypatch.setattr(link, "_ABORT", 0.5)
    trainer, _worker = connect(free_port())
    freed = threading.Event()
    trainer._transport = mock.Mock(broadcast=lambda *_: freed.wait(), abort=freed.set if abort_works else int)
    with pytest.raises(error, match="OMNI_GRPO_SYNC_TIMEOUT"):
        trainer.broadcast(torch.zeros(8), 0.1)
    freed.set()


def test_a_closed_sync_port_is_named():
    port = free_port()
    with pytest.raises(ServerFault, match=f"sync port 127.0.0.1:{port}.*vllm_server_group_port"):
        link.Link("127.0.0.1", port, 1, 2, CPU, 0.5)


def test_vllm_still_has_what_the_nccl_path_calls():
    import inspect

    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    assert "ncclCommAbort" in inspect.getsource(PyNcclCommunicator.destroy)
    assert {"src", "stream"} <= set(inspect.signature(PyNcclCommunicator.broadcast).parameters)
