"""A saved model holds the plugin files that it needs, and no others."""

import json
from pathlib import Path

import pytest

from swift_omni_grpo.utils.portability import make_portable, stored_plugins

FILES = {
    "reward.py": "import secret\n",
    "secret.py": "KEY = 1\n",
    "entry.py": "from parts import templates\n",
    "parts/__init__.py": "",
    "parts/templates.py": "from swift.template import register_template\n",
    "installed.py": "import their_package\n",
}


@pytest.mark.parametrize(
    ("plugins", "template", "variables", "held"),
    [
        (["reward.py"], "qwen2_5_omni", {}, None),
        (["reward.py"], "qwen2_5_omni", {"FPS": "4"}, []),
        (["reward.py"], "smolvlm", {}, []),
        (["reward.py", "entry.py"], "qwen2_5_omni", {}, ["__init__.py", "entry.py", "templates.py"]),
        (["installed.py"], "theirs", {}, ["installed.py"]),
    ],
)
def test_what_a_model_holds(plugins, template, variables, held, tmp_path):
    from swift_omni_grpo import install

    install()
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (model := tmp_path / "model").mkdir()
    plugins = [str(tmp_path / name) for name in plugins]
    (model / "args.json").write_text(json.dumps({"external_plugins": plugins, "template": template}))
    for _ in range(2):
        make_portable(model, variables, None, [])
    args = json.loads((model / "args.json").read_text())
    assert args["omni_grpo_trained_with"] == plugins
    assert [Path(name).is_file() for name in args["external_plugins"]] == [True] * (held is not None)
    assert sorted(path.name for path in model.glob("omni_grpo_plugins/**/*.py")) == (held or [])
    assert len(list(stored_plugins(model, []))) == bool(held) and not list(stored_plugins(model, plugins))
