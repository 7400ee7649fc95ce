"""The real command, against a real server."""

import json
import socket
import subprocess
import sys

import pytest
import requests

from swift_omni_grpo.tools.demo import recipes
from tests.support import media
from tests.support.doctor import write_recipe

pytestmark = pytest.mark.xdist_group("qwen2_5")


def run_doctor(recipe, *flags):
    command = [sys.executable, "-m", "swift_omni_grpo", "doctor", recipe, *flags]
    env = recipes.clean_environment()
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=env)


def test_a_sound_recipe_passes_and_leaves_the_server_as_it_was(qwen2_5_server, videos, tmp_path):
    server = qwen2_5_server.ready()
    before = server.status()["engines"][0]["weight_version"]
    recipe = write_recipe(tmp_path, server.model, server.family, videos, **server.flags)
    result = run_doctor(recipe)
    memory, _method, *listed, verdict = result.stdout.splitlines()
    assert (result.returncode, verdict, result.stderr) == (0, f"{recipe}: no problem found.", "")
    assert listed[:2] == ["optimizations:", "    on   tower reuse"] and len(listed) == 6
    assert memory.startswith("memory: ") and "GB of host memory a rank" in memory
    assert server.health() == 200 and server.status()["engines"][0]["weight_version"] == before
    assert (
        requests.get(f"{server.url}/omni/profile?sync_port={server.port}", timeout=60).json()["sync_port"] == "server"
    )


@pytest.mark.exhaustive
def test_a_server_that_does_not_match(qwen2_5_server, miniature, kinds, tmp_path):
    server, family = qwen2_5_server.ready(), "qwen3_omni_moe"
    three = media.row("<image><image><image>?", images=kinds["image"]["images"] * 3)
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["text"], three])
    recipe = write_recipe(tmp_path, miniature(family), family, rows, env={"FPS": 4}, **server.flags)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_doctor(recipe, "--json", "--vllm_server_group_port", str(taken.getsockname()[1]))
    found = {finding["code"]: finding["message"] for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1 and set(found) == {"port", "server-model", "server-media", "media-limit"}, found
    assert "FPS is 4.0 on the trainer and 2.0 on the server" in found["server-media"]
    assert "model_type qwen2_5_omni, not qwen3_omni_moe" in found["server-model"]
    assert "line 2: 3 images, and it admits 2" in found["media-limit"]
