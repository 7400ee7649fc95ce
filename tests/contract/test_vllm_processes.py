"""vLLM's workers get a port that nobody else is given, and a message whose notification is dropped."""

import threading
from pathlib import Path

from swift_omni_grpo.patches.vllm_processes import lost_wakeup, reserved_ports
from swift_omni_grpo.utils.ports import free_port


def test_a_workers_port_is_one_that_linux_hands_to_nobody(monkeypatch):
    from vllm.utils.network_utils import get_open_port

    reserved_ports()
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = {get_open_port() for _ in range(5)}
    assert len(ports) == 5 and max(ports) < first_ephemeral
    monkeypatch.setenv("VLLM_PORT", str(chosen := free_port()))
    assert get_open_port() == chosen


def test_an_idle_worker_reads_a_message_whose_notification_was_dropped():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    lost_wakeup()
    writer, received = MessageQueue(1, 1, max_chunk_bytes=1024), []
    reader = MessageQueue.create_from_handle(writer.export_handle(), 0)
    reader._spin_condition.busy_loop_s = 0
    writer._spin_condition.notify = lambda: None
    worker = threading.Thread(target=lambda: received.append(reader.dequeue(indefinite=True)), daemon=True)
    worker.start()
    worker.join(0.5)
    writer.enqueue("sample_tokens")
    worker.join(20)
    assert received == ["sample_tokens"]
