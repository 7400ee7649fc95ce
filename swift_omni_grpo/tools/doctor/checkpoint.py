"""Checks a checkpoint's tensor names and shapes, from its headers alone, against the model that its config builds."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import conversion_mapping, core_model_loading

from swift_omni_grpo.tools.doctor.findings import Fatal, Findings, error, note
from swift_omni_grpo.tools.doctor.run_config import RunConfig
from swift_omni_grpo.utils.wording import plural

_INDEX = "model.safetensors.index.json"
_DAMAGED = "Download or copy the checkpoint again."


def check_checkpoint(run: RunConfig) -> Findings:
    """Yield an error if the checkpoint lacks tensors of the model, or has one of another shape."""
    args, folder = run.args, Path(run.args.model_dir)
    if getattr(args, "mcore_model", None) or args.task_type != "causal_lm":  # other weights, or a new head
        return
    stored = _stored_shapes(folder, args.from_hub)
    is_quantized = "quantization_config" in run.model_config  # --quant_method loads plain weights
    if not stored or is_quantized or (model := run.meta_model) is None:
        yield note(
            "skipped",
            "The checkpoint's tensor names were not checked: that takes unquantized safetensors or their index, and "
            "a class that transformers has.",
        )
        return
    wanted, rules = model.state_dict(), conversion_mapping.get_model_conversion_mapping(model)
    merges = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    renames = [rule for rule in rules if not isinstance(rule, core_model_loading.WeightConverter)]
    # Each stored tensor has its name in the model, and the rule, if any, that merges it with others or reshapes it.
    given: dict[str, tuple[str, str | None]] = {name: (name, None) for name in stored}
    for name in [name for name in stored if name not in wanted]:
        given[name] = core_model_loading.rename_source_key(name, renames, merges, model.base_model_prefix, wanted)
    optional = [*map(re.escape, model.all_tied_weights_keys), *(model._keys_to_ignore_on_load_missing or ())]
    found = {target for target, _ in given.values()}
    if missing := [name for name in wanted if name not in found and not any(re.search(p, name) for p in optional)]:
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
            raise Fatal(
                "checkpoint",
                f"{name} in {folder} has the shape {stored[name]}, and config.json gives {list(wanted[target].shape)}.",
                "Use the config.json that was saved with these weights.",
            )


def _stored_shapes(folder: Path, from_hub: bool) -> dict[str, list[int] | None]:
    """Return the shape of each stored tensor. Of a model on a hub there is only the index, so they are None."""
    files = list(folder.glob("model.safetensors"))
    if not files and (folder / _INDEX).exists():
        try:
            index = dict(json.loads((folder / _INDEX).read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError) as problem:
            raise Fatal("checkpoint", f"{folder / _INDEX} cannot be read: {problem!r}.", _DAMAGED) from problem
        if from_hub:
            return dict.fromkeys(index)
        files = [folder / name for name in sorted(set(index.values()))]
    if not (files or from_hub or any(folder.glob("*.bin")) or any(folder.glob("*.safetensors"))):
        raise Fatal("checkpoint", f"{folder} holds no weights.", _DAMAGED)
    shapes: dict[str, list[int] | None] = {}
    for path in files:
        try:
            with safe_open(path, "np") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as problem:
            raise Fatal("checkpoint", f"{path} is missing or damaged: {problem}.", _DAMAGED) from problem
    return shapes
