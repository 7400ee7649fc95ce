"""`omni-grpo train` through torchrun and the real ms-swift. The demo's test has it start a real server."""

import http.server
import subprocess
import sys
import threading

import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port


@pytest.mark.exhaustive
def test_a_server_that_freezes_in_the_first_handshake_meets_a_deadline(miniature, videos, tmp_path):
    over, keys = threading.Event(), []

    class Freezes(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            keys.append(self.headers["Authorization"])
            over.wait()

    family = "qwen2_5_omni"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Freezes) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        recipe = recipes.trainer(miniature(family), family, videos, tmp_path / "run", free_port())
        recipe["ENV"] |= {"OMNI_GRPO_SYNC_TIMEOUT": 2, "OMNI_GRPO_API_KEY": "sesame"}
        recipe["ENV"] |= {"NPROC_PER_NODE": 1, "MASTER_ADDR": "127.0.0.1"}
        path = recipes.write(tmp_path / "train.yaml", recipe | recipes.attached(1, free_port()))
        command = ["train", path, "--vllm_server_port", str(server.server_port), "--no-doctor"]
        try:
            run = subprocess.run(
                [sys.executable, "-m", "swift_omni_grpo", *command],
                env=recipes.clean_environment(),
                capture_output=True,
                text=True,
                timeout=300,
            )
        finally:
            over.set()
            server.shutdown()
    assert run.returncode == 1 and "Traceback" not in run.stdout + run.stderr
    assert f"first handshake with http://127.0.0.1:{server.server_port} failed" in run.stderr
    assert "within 2 s" in run.stderr and keys == ["Bearer sesame"]
    assert "torch.distributed.run" in next(tmp_path.glob("run/logs/*/train.log")).read_text()
