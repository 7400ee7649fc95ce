"""A run with media on machines unlike a developer's."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.utils.ports import free_port
from tests.support.runs import Trainer

FAMILY = "qwen2_5_omni"
pytestmark = pytest.mark.exhaustive


def launched(python, folder, model, rows, env):
    """With the doctor, a server and a reward that has a process of its own."""
    server = recipes.with_server({"ENV": {}}, free_port(), free_port())
    command = ["env", *(f"{name}={value}" for name, value in env.items()), python, "-m", "swift_omni_grpo", "train"]
    flags = {"command": command, "env": server.pop("ENV"), "reward_funcs": ["spread", "omni_math"]}
    run = Trainer(folder, model, FAMILY, rows, **server | flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert sum(run.column("omni/decodes")) + sum(run.column("omni/cache_hits")) > 0
    return run


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_on_conda_forges_python(miniature, videos, tmp_path):
    """It has this Python's version, and so can use its packages."""
    version, prefix = sysconfig.get_python_version(), tmp_path / "conda"
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}"], check=True)
    packages = prefix / "lib" / f"python{version}" / "site-packages"
    shutil.rmtree(packages)
    packages.symlink_to(sysconfig.get_path("purelib"))
    python = str(prefix / "bin" / "python")
    assert subprocess.check_output([python, "-c", "import sys; print(sys.base_prefix)"], text=True) == f"{prefix}\n"
    launched(python, tmp_path, miniature(FAMILY), videos, {})


def test_in_a_pod_with_a_read_only_home(miniature, videos, tmp_path):
    """Not even root can write under /proc."""
    env = {"HOME": "/proc/self/home", "TMPDIR": tmp_path, "OMNI_GRPO_CACHE_DIR": "/proc/self/home/clips"}
    env |= {"OMNI_GRPO_SERVICE_HOST": "10.0.0.1", "OMNI_GRPO_PORT": "tcp://10.0.0.1:8000"}
    run = launched(sys.executable, tmp_path, miniature(FAMILY), videos, env)
    assert "The media cache /proc/self/home/clips cannot be written" in run.log
    assert f"caches go to {tmp_path}" in run.log
