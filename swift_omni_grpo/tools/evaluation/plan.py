"""Decides what to evaluate: from the user's flags, and for those not given, from the checkpoint's training."""

import argparse
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.identity import media_items
from swift_omni_grpo.tools.evaluation.results import CONVERTED, read_result
from swift_omni_grpo.utils.checkpoints import TRAINED_WITH
from swift_omni_grpo.utils.recipe import as_flags
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

_NEW_TOKENS = 1024
_BATCH = 8
# They shape the prompt, and `swift infer` does not take them from the checkpoint.
_REMEMBERED = ("max_pixels", "enable_thinking", "preserve_thinking", "add_non_thinking_prefix")
_REPLACED = {
    "--model": "the first argument",
    "--adapters": "the first argument",
    "--val_dataset": "--dataset",
    "--result_path": "--output",
    "--metric": "--reward_funcs",
}


@dataclass(frozen=True)
class EvaluationPlan:
    """The checkpoint, the rows, the rewards and the flags of one evaluation."""

    checkpoint: str
    request: Request
    rows: list[Row]
    bad_rows: list[Problem]  # that the importer could not read
    rewards: list[str]
    flags: list[str]  # for `swift infer`
    training: dict[str, Any]  # the checkpoint's args.json
    notes: list[str]
    num_samples: int


def make_plan(
    checkpoint: str, request: Request, flags: Sequence[str], num_samples: int, media_folder: Path
) -> EvaluationPlan:
    checkpoint = _locate(checkpoint)
    is_adapter = Path(checkpoint, "adapter_config.json").is_file()
    training = _training_arguments(Path(checkpoint, "args.json"))
    given, others = _split(flags)
    if given.reward_funcs == []:
        raise ConfigError("--reward_funcs needs at least one name, as in --reward_funcs omni_choice.")
    names = {flag.partition("=")[0].replace("-", "_").replace("__", "--") for flag in others}
    for flag, instead in _REPLACED.items():
        if flag in names and not (flag == "--model" and is_adapter):
            raise ConfigError(f"`omni-grpo eval` takes {instead} in the place of {flag}.")

    request = replace(request, columns=request.columns or training.get("columns") or {})
    conversion = Conversion(request, media_folder)
    read, converts = list(conversion.as_swift_reads()), not conversion.layout.is_for_swift
    rows, bad_rows = [row for row in read if isinstance(row, Row)], [row for row in read if isinstance(row, Problem)]
    # A benchmark's rows say how they are scored, whatever the checkpoint was trained on.
    rewards = given.reward_funcs or (conversion.rewards.split()[:1] if converts else training.get("reward_funcs"))
    if not rewards and not any("problem_type" in row.values for row in rows):
        raise ConfigError(f"{checkpoint} records no rewards. Name some, as in --reward_funcs omni_choice.")
    remembered = training.get(TRAINED_WITH) or training.get("external_plugins") or []
    plugins, notes = _plugins(given.external_plugins, remembered)
    if converts:
        notes.append(f"{CONVERTED} {conversion.layout.title}.")
        notes += [f"Spans that pass their clip's end:\n{conversion.overlong}"] * bool(conversion.overlong.count)
        notes += [f"Rows with an empty media cell:\n{conversion.lacking}"] * bool(conversion.lacking.count)
    defaults: dict[str, object] = {
        "adapters" if is_adapter else "model": checkpoint,
        "temperature": 0 if num_samples == 1 else training.get("temperature") or 1.0,
        "max_batch_size": _BATCH,
        "columns": {} if converts else request.columns,
        "stream": False,
        "truncation_strategy": "delete",  # a prompt that is too long is reported, not cut
        "max_new_tokens": training.get("max_completion_length") or _NEW_TOKENS,
        **{name: training[name] for name in _REMEMBERED if training.get(name) is not None},
    }
    if num_samples > 1:
        defaults |= {"top_k": training.get("top_k", -1), "top_p": training.get("top_p", 1.0)}
    # Of a flag given twice, the last counts.
    flags = [*as_flags(defaults), *others, "--external_plugins", str(PLUGIN_PATH), *plugins]
    rewards = list(dict.fromkeys(rewards or ["omni_auto"]))
    return EvaluationPlan(checkpoint, request, rows, bad_rows, rewards, flags, training, notes, num_samples)


def files_read(plan: EvaluationPlan, output: Path) -> Iterator[Path | str]:
    """Yield the rows' media, and what the flags name: the plugins, a system prompt's file, and the models' files."""
    yield from (item for row in plan.rows for item in media_items(row.values) if isinstance(item, str))
    named = [Path(flag.rpartition("=")[2] if flag.startswith("--") else flag) for flag in plan.flags if flag]
    yield from named
    try:
        read_result(output)  # which people keep in the checkpoint's folder
    except DataError:
        folders = filter(os.path.isdir, [*named, plan.training.get("model") or plan.checkpoint])
        yield from (file for folder in folders for file in Path(folder).iterdir())


def _locate(checkpoint: str) -> str:
    """Return a checkpoint folder's full path, or a hub's model id as it is."""
    if checkpoint.startswith("-"):
        raise ConfigError(f"Give the checkpoint first, before {checkpoint}.")
    folder = Path(checkpoint).expanduser()
    if not os.path.exists(folder):
        if re.fullmatch(r"\w[\w.-]*/(?!checkpoint-)[\w.-]+", checkpoint) and not folder.parent.exists():
            return checkpoint
        raise ConfigError(f"The checkpoint {checkpoint} does not exist.")
    if not any(os.path.isfile(folder / name) for name in ("config.json", "adapter_config.json")):
        inside = [path for pattern in ("checkpoint-*", "*/checkpoint-*") for path in folder.glob(pattern)]
        hint = f" Did you mean {max(inside, key=os.path.getmtime)}?" if inside else ""
        raise ConfigError(f"{checkpoint} is no checkpoint: it holds no config.json or adapter_config.json.{hint}")
    return os.path.abspath(folder)


def _training_arguments(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Copy it again from the run's folder.") from error


def _split(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parse --reward_funcs and --external_plugins out of `flags`: they take several values, which Click cannot do."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--reward_funcs", "--reward-funcs", nargs="*", action="extend")
    parser.add_argument("--external_plugins", "--external-plugins", nargs="*", action="extend")
    return parser.parse_known_args(flags)


def _plugins(given: list[str] | None, remembered: list[str]) -> tuple[list[str], list[str]]:
    """Return the plugin files to load, and notes for the user.

    As in `swift infer`, the checkpoint's are loaded unless the user names some.
    """
    files = [os.path.expanduser(name) for name in (remembered if given is None else given)]
    if given is None:  # the copy of ours that it was trained with may be gone, or of another release
        files = [name for name in files if Path(name).name != PLUGIN_PATH.name]
    absent = [name for name in files if not os.path.isfile(name)]
    if given and absent:
        raise ConfigError(f"The plugin {absent[0]} does not exist.")
    notes = [f"The checkpoint was trained with the plugin {name}, which is not here." for name in absent]
    return [name for name in files if name not in absent], notes
