"""Checks a checkpoint's tensor names and shapes, from its headers alone, against the model that its config builds."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.doctor.findings import Finding, error, note
from swift_omni_grpo.tools.doctor.run_config import RunConfig
from swift_omni_grpo.utils.upstream import resolve
from swift_omni_grpo.utils.wording import plural

_INDEX = "model.safetensors.index.json"
Shapes = dict[str, list[int] | None]


def check_checkpoint(run: RunConfig) -> Iterator[Finding]:
    args, folder = run.args, Path(run.args.model_dir)
    if getattr(args, "mcore_model", None) or args.task_type != "causal_lm":  # other weights, or a new head
        return
    try:
        stored = _stored(folder, args.from_hub)
    except ConfigError as problem:
        yield error("checkpoint", str(problem), "Download or copy the checkpoint again.")
        return
    is_quantized = "quantization_config" in run.model_config  # --quant_method loads plain weights
    if not stored or is_quantized or (model := run.meta_model) is None:
        yield note(
            "skipped",
            "The checkpoint's tensor names were not checked: that takes unquantized safetensors or their index, and "
            "a class that transformers has.",
        )
        return
    wanted = model.state_dict()
    rename = _renamer(model, wanted)
    given = {name: rename(name) for name in stored}
    optional = [*map(re.escape, model.all_tied_weights_keys), *(model._keys_to_ignore_on_load_missing or ())]
    found = {target for target, _ in given.values()}
    missing = [name for name in wanted if name not in found and not any(re.search(p, name) for p in optional)]
    if missing:
        strays = [name for name, (target, _) in given.items() if target not in wanted]
        has = f" It has {plural(len(strays), 'other')}, such as {strays[0]}." if strays else ""
        yield error(
            "checkpoint",
            f"{folder} lacks {len(missing):,} of the {len(wanted):,} tensors of {type(model).__name__}, such as "
            f"{missing[0]}.{has} transformers would fill the gaps at random and train on.",
            "Convert the checkpoint to this class's names (`swift export`, `megatron export`), or use the original.",
        )
    for name, (target, merged) in given.items():
        if target in wanted and not merged and stored[name] not in (None, list(wanted[target].shape)):
            yield error(
                "checkpoint",
                f"{name} in {folder} has the shape {stored[name]}, and config.json gives {list(wanted[target].shape)}.",
                "Use the config.json that was saved with these weights.",
            )
            break


def _stored(folder: Path, from_hub: bool) -> Shapes:
    files = [path for path in [folder / "model.safetensors"] if path.exists()]
    if not files and (folder / _INDEX).exists():
        try:
            index = dict(json.loads((folder / _INDEX).read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError) as problem:
            raise ConfigError(f"{folder / _INDEX} cannot be read: {problem!r}.") from problem
        if from_hub:
            return dict.fromkeys(index)
        files = [folder / name for name in sorted(set(index.values()))]
    if not (files or from_hub or any(folder.glob("*.bin")) or any(folder.glob("*.safetensors"))):
        raise ConfigError(f"{folder} holds no weights.")
    shapes: Shapes = {}
    for path in files:
        try:
            with safe_open(path, "np") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as problem:
            raise ConfigError(f"{path} is missing or damaged: {problem}.") from problem
    return shapes


def _renamer(model: PreTrainedModel, wanted: dict[str, Any]) -> Callable[[str], tuple[str, str | None]]:
    """Return a function that maps a checkpoint's tensor name to the model's, by transformers' own rules.

    That function's second result is set for a tensor that is merged with others, or reshaped.
    """
    loading = resolve("transformers.core_model_loading")
    rules = resolve("transformers.conversion_mapping:get_model_conversion_mapping")(model)
    merges = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renames = [rule for rule in rules if not isinstance(rule, loading.WeightConverter)]

    def rename(name: str) -> tuple[str, str | None]:
        if name in wanted:
            return name, None
        return loading.rename_source_key(name, renames, merges, model.base_model_prefix, wanted)

    return rename
