"""ms-swift's own client at the other end works, or is told why not."""

import socket

import pytest
import requests

from swift_omni_grpo.utils.ports import free_port
from tests.support import media
from tests.support.proxy import Proxy

pytestmark = pytest.mark.xdist_group("qwen3")


def post(url, route, **body):
    return requests.post(f"{url}/{route}/", json=body, timeout=60)


def test_the_handshake_that_a_gpu_trainer_makes_before_it_loads_plugins(qwen3_server):
    from swift_omni_grpo.weight_sync.link import rendezvous

    server, port = qwen3_server.ready(), free_port()
    for _ in range(2):
        assert post(server.url, "init_communicator", host="0.0.0.0", port=port, world_size=2).ok
        assert rendezvous("127.0.0.1", port, 1, 2, timeout=30).world_size == 2
    assert post(server.url, "close_communicator").ok


def test_a_sync_port_that_is_taken_or_not_forwarded_is_refused_at_once(qwen3_server):
    server = qwen3_server.ready()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        answer = post(server.url, "init_communicator", host="0.0.0.0", port=taken.getsockname()[1], world_size=2)
    assert answer.status_code == 409 and "is taken" in answer.text
    with Proxy(server.port, host="127.0.0.2") as proxy:
        answer = post(
            f"http://127.0.0.2:{proxy.port}", "init_communicator", host="0.0.0.0", port=free_port(), world_size=2
        )
    assert answer.status_code == 409 and "is closed at 127.0.0.2" in answer.text


def test_a_stock_sync_on_a_cpu_is_told_to_use_the_plugin(qwen3_server):
    answer = post(qwen3_server.ready().url, "update_flattened_params", metadatas=[])
    assert answer.status_code == 409 and "--external_plugins" in answer.text


def test_a_rollout_for_other_weights_is_refused(qwen3_server):
    from swift_omni_grpo import Settings
    from swift_omni_grpo.errors import ServerFault
    from swift_omni_grpo.rollout.connection import Connection

    connection = Connection(qwen3_server.ready().url, Settings())
    with pytest.raises(ServerFault, match=r"does not have the trainer's weights \(another-run\)"):
        connection.call("generate", 30, requests=[media.row("?")], config={}, version="another-run", suppressed=[])
