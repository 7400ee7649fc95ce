"""Who may call the server's routes. The app is called in this process, with a made-up address for the client."""

from types import SimpleNamespace

import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.ports import free_port

ELSEWHERE = "192.0.2.9"


@pytest.fixture
def server(configured):
    """server(key, host) gives ms-swift's server with the plugin's routes, and an engine that has failed."""
    from fastapi import FastAPI
    from swift.pipelines.infer.rollout import SwiftRolloutDeploy

    built = []

    def build(key=None, host="0.0.0.0"):
        deploy = SwiftRolloutDeploy.__new__(SwiftRolloutDeploy)
        deploy.args = SimpleNamespace(**vars(configured("qwen2_5_omni")))
        vars(deploy.args).update(api_key=key, host="127.0.0.1", port=free_port())
        deploy.app = FastAPI()
        built.append(deploy)
        deploy._register_rl_rollout_app()
        deploy.args.host = host  # after it has bound to loopback
        deploy.engines = [SimpleNamespace(failure="It died at clip.mp4", stacks=lambda: "frames")]
        return deploy

    yield build
    for deploy in built:
        deploy.listener.close()


def client(deploy, address, **headers):
    from fastapi.testclient import TestClient

    return TestClient(deploy.app, "http://127.0.0.1", client=(address, 1), headers=headers)


@pytest.mark.parametrize(
    ("key", "address", "headers"),
    [
        (None, ELSEWHERE, {}),
        (None, f"::ffff:{ELSEWHERE}", {"Authorization": "Bearer ", "X-Forwarded-For": "127.0.0.1"}),
        ("sesame", ELSEWHERE, {"Authorization": "Bearer barley"}),
        ("sesame", "127.0.0.1", {}),
    ],
)
def test_every_route_but_health_refuses_a_stranger(server, key, address, headers):
    deploy = server(key)
    stranger, paths = client(deploy, address, **headers), deploy.app.openapi()["paths"]
    assert {"/omni/stacks", "/omni/profile", "/omni/calls/{call_id}", "/update_named_param/"} <= paths.keys()
    for path in paths.keys() - {"/health", "/health/"}:
        for method in paths[path]:
            reply = stranger.request(method, path)
            assert reply.status_code == 401 and "OMNI_GRPO_API_KEY" in reply.text, path
    health = stranger.get("/health")
    assert health.json()["status"] == "failed" and "clip.mp4" not in health.text


@pytest.mark.parametrize(
    ("key", "address"),
    [(None, "127.0.0.1"), (None, "127.0.1.1"), (None, "::1"), (None, "::ffff:127.0.0.1"), ("sesame", ELSEWHERE)],
)
def test_a_trainer_on_loopback_or_with_the_key_is_admitted(server, key, address):
    trainer = client(server(key), address, **({"Authorization": f"Bearer {key}"} if key else {}))
    assert trainer.get("/omni/stacks").text == "frames" and trainer.get("/get_world_size/").status_code == 200
    assert "clip.mp4" in trainer.get("/health").text


@pytest.mark.parametrize(("key", "expected"), [(None, "127.0.0.1"), ("sesame", "0.0.0.0")])
def test_without_a_key_the_sync_port_stays_on_loopback(server, key, expected):
    from concurrent.futures import Future

    def submit(name, payload, deadline):
        (future := Future()).set_result(payload["host"])
        return future

    deploy = server(key)
    deploy.engines = [SimpleNamespace(submit=submit)]
    call = {"name": "open_link", "payload": {"host": "0.0.0.0"}}
    reply = client(deploy, "127.0.0.1", Authorization="Bearer sesame").put("/omni/calls/1", json=call)
    assert reply.json() == {"groups": [], "results": [expected]}


def test_a_server_that_could_admit_nobody_does_not_start(server, monkeypatch):
    from swift_omni_grpo.server import processes

    elsewhere = SimpleNamespace(getsockname=lambda: (ELSEWHERE, 1), close=object)
    monkeypatch.setattr(processes, "listen", lambda *_: elsewhere)
    server("sesame")
    with pytest.raises(ConfigError, match=r"needs a key\. Set OMNI_GRPO_API_KEY"):
        server()
