"""Decides what to evaluate: from the user's flags, and for those not given, from the checkpoint's training."""

import argparse
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tool_use import SCHEDULER
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.identity import media_items
from swift_omni_grpo.tools.evaluation.results import CONVERTED, Record, read_result
from swift_omni_grpo.utils.checkpoints import TRAINED_WITH
from swift_omni_grpo.utils.recipe import as_flags
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

# They shape the prompt, and `swift infer` does not take them from the checkpoint.
_REMEMBERED = ("max_pixels", "enable_thinking", "preserve_thinking", "add_non_thinking_prefix")
_REPLACED = {
    "--model": "the first argument",
    "--adapters": "the first argument",
    "--val_dataset": "--dataset",
    "--result_path": "--output",
    "--metric": "--reward_funcs",
}


class EvaluationPlan:
    """The checkpoint, the rows, the rewards and the `swift infer` flags of one evaluation."""

    def __init__(self, checkpoint: str, request: Request, flags: list[str], num_samples: int, media: Path) -> None:
        """Read the rows. Media that are embedded in the source are written to the folder `media`."""
        self.checkpoint, self.num_samples = _locate(checkpoint), num_samples
        self.training = training = _training_arguments(Path(self.checkpoint, "args.json"))
        is_adapter = Path(self.checkpoint, "adapter_config.json").is_file()
        given, others = _parse_flags(flags, is_adapter)
        self.request = replace(request, columns=request.columns or training.get("columns") or {})
        conversion = Conversion(self.request, media)
        read, converts = list(conversion.as_swift_reads()), not conversion.layout.is_for_swift
        self.rows = [row for row in read if isinstance(row, Row)]
        self.bad_rows = [row for row in read if isinstance(row, Problem)]

        # A benchmark's rows say how they are scored, whatever the checkpoint was trained on.
        rewards = given.reward_funcs or (conversion.rewards.split()[:1] if converts else training.get("reward_funcs"))
        if not rewards and not any("problem_type" in row.values for row in self.rows):
            raise ConfigError(f"{self.checkpoint} records no rewards. Name some, as in --reward_funcs omni_choice.")
        self.rewards = list(dict.fromkeys(rewards or ["omni_auto"]))
        plugins, self.notes = _plugins(given.external_plugins, training)
        if converts:
            overlong, lacking = conversion.overlong, conversion.lacking
            self.notes.append(f"{CONVERTED} {conversion.layout.title}.")
            self.notes += [f"Spans that pass their clip's end:\n{overlong}"] * bool(overlong.count)
            self.notes += [f"Rows with an empty media cell:\n{lacking}"] * bool(lacking.count)

        defaults = {
            "adapters" if is_adapter else "model": self.checkpoint,
            "temperature": 0 if num_samples == 1 else training.get("temperature") or 1.0,
            "max_batch_size": 8,
            "columns": json.dumps({} if converts else self.request.columns),  # escaped, as in stored results
            "stream": False,
            "truncation_strategy": "delete",  # a prompt that is too long is reported, not cut
            "max_new_tokens": training.get("max_completion_length") or 1024,
            **{name: training[name] for name in _REMEMBERED if training.get(name) is not None},
        }
        scheduler = given.multi_turn_scheduler or training.get("multi_turn_scheduler")
        if given.multi_turn_scheduler not in (None, SCHEDULER, "none"):
            raise ConfigError(f"`omni-grpo eval` takes --multi_turn_scheduler {SCHEDULER} or none, and no other.")
        self.tools = {"max_turns": given.max_turns or training.get("max_turns")} if scheduler == SCHEDULER else None
        if num_samples > 1:  # `swift sft` stores null for both
            defaults |= {"top_k": training.get("top_k") or -1, "top_p": training.get("top_p") or 1.0}
        # Of a flag given twice, the last counts.
        self.flags = [*as_flags(defaults), *others, "--external_plugins", str(PLUGIN_PATH), *plugins]

    def files_read(self, output: Path) -> Iterator[Path | str]:
        """Yield the rows' media, and what the flags name: the plugins, a system prompt's file, the models' files."""
        yield from (item for row in self.rows for item in media_items(row.values) if isinstance(item, str))
        named = [Path(flag.rpartition("=")[2] if flag.startswith("--") else flag) for flag in self.flags if flag]
        yield from named
        try:
            read_result(output)  # which people keep in the checkpoint's folder
        except DataError:
            folders = filter(os.path.isdir, [*named, self.training.get("model") or self.checkpoint])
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


def _training_arguments(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Copy it again from the run's folder.") from error


def _parse_flags(flags: list[str], is_adapter: bool) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags that have training's names and that `eval` reads itself, and the others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--reward_funcs", "--reward-funcs", nargs="*", action="extend")
    parser.add_argument("--external_plugins", "--external-plugins", nargs="*", action="extend")
    parser.add_argument("--multi_turn_scheduler", "--multi-turn-scheduler")
    parser.add_argument("--max_turns", "--max-turns", type=int)
    given, others = parser.parse_known_args(flags)
    if given.reward_funcs == []:
        raise ConfigError("--reward_funcs needs at least one name, as in --reward_funcs omni_choice.")
    for flag in (word.partition("=")[0].replace("-", "_").replace("__", "--") for word in others):
        if flag in _REPLACED and not (flag == "--model" and is_adapter):
            raise ConfigError(f"`omni-grpo eval` takes {_REPLACED[flag]} in the place of {flag}.")
    return given, others


def _plugins(given: list[str] | None, training: Record) -> tuple[list[str], list[str]]:
    """Return the plugin files to load, and notes for the user.

    As in `swift infer`, the checkpoint's are loaded unless the user names some.
    """
    # The copy of our own plugin that it was trained with may be gone, or of another release.
    trained_with = training.get(TRAINED_WITH) or training.get("external_plugins") or []
    remembered = [name for name in trained_with if Path(name).name != PLUGIN_PATH.name]
    files = [os.path.expanduser(name) for name in (remembered if given is None else given)]
    absent = [name for name in files if not os.path.isfile(name)]
    if given and absent:
        raise ConfigError(f"The plugin {absent[0]} does not exist.")
    notes = [f"The checkpoint was trained with the plugin {name}, which is not here." for name in absent]
    return [name for name in files if name not in absent], notes
