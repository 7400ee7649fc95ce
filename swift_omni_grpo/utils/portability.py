"""Makes a checkpoint or a merged model load elsewhere, with its template and its media settings.

ms-swift imports the files that a model's args.json names under `external_plugins`, and knows no path that starts at the
model. So a model that needs nothing names no file. Any other names ours, which finds the rest in the model's folder.
"""

import json
import modulefinder
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from swift_omni_grpo.utils.checkpoints import TRAINED_WITH, arguments_of
from swift_omni_grpo.utils.files import write_whole
from swift_omni_grpo.utils.upstream import PLUGIN_PATH, resolve

LOADER, PLUGINS = "omni_grpo_load.py", "omni_grpo_plugins"  # in the model's folder
_NAMED = PLUGIN_PATH.parent / f"if_missing_pass_--external_plugins_with_the_{LOADER}_in_the_checkpoint" / "omni_grpo.py"
_REGISTERS = re.compile(rb"\b(register_(template|model)|(TEMPLATE|MODEL)_MAPPING|(agent_template|tuners)_map)\b")
_LOADER = '''"""Gives ms-swift the template and the media settings of this model. Pass it to --external_plugins."""

import os
import sys
from pathlib import Path

from swift.model import MODEL_MAPPING
from swift.utils import import_external_file

VARIABLES = {variables!r}
MAX_PIXELS = {max_pixels!r}
TEMPLATE_IS_OF_THE_PLUGIN = {needs_package!r}

try:
    from swift_omni_grpo import install
except ModuleNotFoundError:
    if TEMPLATE_IS_OF_THE_PLUGIN:
        sys.exit("This model's template is part of swift-omni-grpo. Install that package.")
    if MAX_PIXELS and not any(word.startswith(("--max_pixels", "--max-pixels")) for word in sys.argv):
        sys.exit(f"This model was trained with --max_pixels {{MAX_PIXELS}}. Add that flag.")
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, value)
    for file in sorted(Path(__file__).parent.glob("{plugins}/*/plugin.txt")):
        import_external_file(str(file.with_name(file.read_text())))
    for meta in MODEL_MAPPING.values():  # so that `swift export` carries them over
        meta.additional_saved_files = [*meta.additional_saved_files, *{carried!r}]
else:
    install()
'''


def make_portable(model: Path, variables: Mapping[str, str], max_pixels: int | None, carried: list[str]) -> None:
    """Rewrite a model's args.json, and put what it needs beside it, unless that has been done.

    `variables` and `max_pixels` are the media settings that are not ms-swift's defaults.
    """
    if not (model / "args.json").exists() or TRAINED_WITH in (args := arguments_of(model)):
        return
    plugins = [Path(name).expanduser().absolute() for name in args.get("external_plugins") or ()]
    theirs = {path: _with_imports(path) for path in plugins if path.name != PLUGIN_PATH.name and path.is_file()}
    needs_package = _is_ours(args)
    # Reward files stay behind: they may hold keys, or import what a serving machine lacks.
    needed = [path for path in theirs if any(_REGISTERS.search(file.read_bytes()) for file in theirs[path])]
    if not (needed or needs_package or _is_stock(args)):  # registered by an installed package that one of them imports
        needed = list(theirs)
    for number, plugin in enumerate(needed):
        for file in theirs[plugin]:
            copy = model / PLUGINS / f"{number:02}" / file.relative_to(plugin.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        (model / PLUGINS / f"{number:02}" / "plugin.txt").write_text(plugin.name)
    if needs_us := bool(needed or needs_package or variables or max_pixels):
        fields = {"variables": dict(variables), "max_pixels": max_pixels, "needs_package": needs_package}
        write_whole(model / LOADER, [_LOADER.format(**fields, plugins=PLUGINS, carried=carried)])
    args |= {"external_plugins": [str(_NAMED)] * needs_us, TRAINED_WITH: list(map(str, plugins))}
    write_whole(model / "args.json", [json.dumps(args, ensure_ascii=False, indent=2)])


def stored_plugins(model: Path, given: list[str]) -> Iterator[Path]:
    """Yield the plugin files that a model holds, but for those of which a file of the same name is `given`."""
    for file in sorted(model.glob(f"{PLUGINS}/*/plugin.txt")):
        if (name := file.read_text()) not in {Path(path).name for path in given}:
            yield file.with_name(name)


def _with_imports(plugin: Path) -> list[Path]:
    """Return a plugin file, and the modules in its folder that it imports."""
    finder = modulefinder.ModuleFinder([str(plugin.parent)], excludes=["swift", "swift_omni_grpo"])
    finder.run_script(str(plugin))
    return [Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])]


def _is_stock(args: Mapping[str, Any]) -> bool:
    names = {"template": "swift.template:TemplateType", "model_type": "swift.model:ModelType"}
    return all(hasattr(resolve(known), args[key]) for key, known in names.items() if args.get(key))


def _is_ours(args: Mapping[str, Any]) -> bool:
    meta = resolve("swift.template:TEMPLATE_MAPPING").get(args.get("template"))
    return bool(meta) and meta.template_cls.__module__.startswith("swift_omni_grpo.")
