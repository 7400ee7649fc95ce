import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import FAMILIES


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # on one worker, so that ms-swift and vLLM are imported once
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("contract"))


@pytest.fixture(scope="session")
def configured(miniature):
    """configured(family) gives ms-swift's arguments for a server, parsed with the plugin installed."""
    from swift.arguments import RolloutArguments

    from tests.support.runs import PLUGIN

    @functools.cache
    def parse(family):
        return RolloutArguments(
            model=str(miniature(family)), model_type=family, torch_dtype="float32", external_plugins=[PLUGIN]
        )

    return parse


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def template(configured, family):
    return configured(family).get_template()


@pytest.fixture(scope="session")
def stock(miniature, kinds, tmp_path_factory):
    """What the hosts do without the plugin. Patches cannot be undone, so another process finds out."""
    folder = tmp_path_factory.mktemp("stock")
    (folder / "in.json").write_text(json.dumps({"models": {f: str(miniature(f)) for f in FAMILIES}, "kinds": kinds}))
    subprocess.run([sys.executable, "-m", "tests.support.stock_probe", folder], check=True, timeout=400)
    return json.loads((folder / "out.json").read_text())
