"""A trainer under `omni-grpo train` does not wait for a server whose supervisor has given up."""

from types import SimpleNamespace

import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import RecoveryFailed
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.ports import free_port


def test_the_launchers_note_ends_the_wait(tmp_path, monkeypatch):
    from swift_omni_grpo.rollout.client import GuardedClient

    where = {"base_urls": [f"http://127.0.0.1:{free_port()}"], "hosts": ["127.0.0.1"], "group_ports": [free_port()]}
    stock = SimpleNamespace(**where, pynccl_comms=[], close_communicator=lambda: None)
    client = GuardedClient(stock, None, None, Settings(recovery_timeout=5), lambda: None)
    monkeypatch.setenv(notes.FOLDER, str(tmp_path))
    notes.Notes(tmp_path).write(notes.SERVER_GONE, "Its supervisor has given up")
    with pytest.raises(RecoveryFailed, match=r"supervisor has given up.*refuses connections"):
        client.reconnect()
