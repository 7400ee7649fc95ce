import socket
import subprocess
import sys

import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils import ports
from swift_omni_grpo.utils.ports import free_port


def test_a_port_can_be_bound_and_is_none_that_the_kernel_hands_out():
    with socket.socket() as server:  # without SO_REUSEADDR, as ms-swift probes it
        server.bind(("127.0.0.1", port := free_port()))
    assert port < 32768  # where Linux's default range starts


def test_a_port_is_given_once_across_processes(monkeypatch):
    port = free_port()
    monkeypatch.setattr(ports, "_PORTS", [port])
    with pytest.raises(ConfigError, match="is taken"):
        free_port()
    other = f"from swift_omni_grpo.utils import ports; ports._PORTS = [{port}]; ports.free_port()"
    assert "is taken" in subprocess.run([sys.executable, "-c", other], capture_output=True, text=True).stderr


def test_a_port_that_a_server_holds_is_passed_over(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(ports, "_PORTS", [server.getsockname()[1]])
        with pytest.raises(ConfigError, match="is taken"):
            free_port()
