"""Parses and validates a recipe with ms-swift's own argument classes. It starts nothing, and goes on past a mistake."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from swift.arguments import RLHFArguments, RolloutArguments
from swift.model import MODEL_MAPPING
from swift.template import TEMPLATE_MAPPING
from swift.utils.utils import _patch_get_type_hints
from transformers import HfArgumentParser

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.patches.dry_run import dry_run
from swift_omni_grpo.patches.megatron_async import require_async_support
from swift_omni_grpo.tools.doctor.findings import Check, Finding, Findings, attempt, cause, error, warning
from swift_omni_grpo.tools.doctor.megatron import megatron_arguments
from swift_omni_grpo.tools.doctor.run_config import Arguments
from swift_omni_grpo.tools.doctor.spelling import Command
from swift_omni_grpo.utils.deadline import within
from swift_omni_grpo.utils.recipe import as_flags
from swift_omni_grpo.utils.wording import suggestion

_HUB_TIMEOUT = 120
# These connect to a server, join a process group, claim a device, fetch weights or write to output_dir.
_SKIPPED_STEPS = (
    "_init_external_vllm", "_init_device", "_init_ddp", "_check_device_count", "_init_adapters", "_add_version",
    "_init_result_path", "_init_swanlab",
)  # fmt: skip


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _arguments_class(command: Command) -> Any:
    if command == "megatron rlhf":
        return megatron_arguments()
    return RLHFArguments if command == "swift rlhf" else RolloutArguments


def parse(command: Command, values: Mapping[str, Any]) -> Check[dict[str, Any]]:
    """Yield a finding for each bad key, and return all the command's typed arguments.

    Keys are parsed one at a time, so that every bad one is named. A refused key keeps its default.
    """
    with _patch_get_type_hints():
        parser, accepted = _Parser([_arguments_class(command)]), {}
    names = [field.name for field in fields(_arguments_class(command)) if field.init]
    for key, value in values.items():
        words = as_flags({key: value})
        try:
            parsed, left = (None, words) if "help".startswith(key) else parser.parse_known_args(words)
        except ConfigError as problem:
            if not str(problem).startswith("ambiguous option"):
                yield error("bad-value", f"{key}: {str(problem).partition(': ')[2]}.", _remedy(value))
                continue
            left = words
        if left == words:
            level = warning if values.get("ignore_args_error") else error
            yield level("unknown-key", f"`{command}` has no key {key}.", suggestion(key, names, "Remove it."))
        elif left:
            yield error("bad-value", f"{key} takes one value, and has {len(words) - 1}.", "Keep one.")
        elif value is not None:
            accepted[key] = value
        elif getattr(parsed, key, None) is not None:
            yield error("bad-value", f"{key} has no value, which ms-swift reads as the word 'None'.", _remedy(None))
    return vars(parser.parse_known_args(as_flags(accepted))[0])


def _remedy(value: object) -> str:
    if value is None:
        return "Give it a value, or remove the key for its default."
    if isinstance(value, bool):
        return "YAML reads no, off, yes and on as false and true. To mean the word, put it in quotes."
    return "Correct the value."


def validate(command: Command, values: dict[str, Any]) -> Check[Arguments]:
    """Yield ms-swift's objections to `values`, and return the arguments as it completes them.

    Their `model_info` is None if the model's config could not be read.
    """
    dry_run()  # this one process is not the run's, so `machine` checks the ranks and devices instead
    args: Any = object.__new__(_dry_run_class(_arguments_class(command)))
    vars(args).update(values, model_info=None, model_meta=None, model_dir=None, skip_megatron_init=True, findings=[])
    yield from _drop_blockers(args)
    args.adapters = [adapter for adapter in args.adapters if os.path.isdir(adapter)]
    if not args.dataset and command != "swift rollout":
        args.dataset = ["-"]  # ms-swift's complaint would end its other checks, so datasets.load makes it instead
    if command == "megatron rlhf" and not args.use_ray:
        yield from attempt("refused", require_async_support, args)
        args.async_generate = False  # which ms-swift would refuse, and the plugin's trainer has
    args.__post_init__()
    args.dataset, args.port = values["dataset"], values.get("port")
    if command == "swift rlhf":
        args._init_eval_strategy()  # in case a mistake ended the above early
    yield from args.findings
    return args


def _drop_blockers(args: Arguments) -> Findings:
    """Report and reset the values at which ms-swift would stop, and leave the rest unchecked."""
    known = {"model_type": list(MODEL_MAPPING), "template": list(TEMPLATE_MAPPING)}
    known["tuner_type"] = sorted(args.supported_tuners | {"lora_llm"})
    for key, names in known.items():
        if (name := getattr(args, key)) is not None and name not in names:
            yield error("bad-value", f"There is no {key} {name!r}.", suggestion(name, names, "Remove the key."))
            setattr(args, key, "lora" if key == "tuner_type" else None)
    for key in ("resume_from_checkpoint", "mcore_model", "mcore_adapter"):
        if (checkpoint := getattr(args, key, None)) and not Path(checkpoint).expanduser().is_dir():
            remedy = f"Name a checkpoint's folder. Relative paths start at {Path.cwd()}."
            yield error("resume", f"{key} {checkpoint} is no folder.", remedy)
            setattr(args, key, None)
    if getattr(args, "vllm_mode", None) == "server" and not (args.vllm_server_host or args.vllm_server_base_url):
        yield error("server", "vllm_mode is server, and the recipe does not say where.", "Add vllm_server_host.")
        args.use_vllm, args.vllm_mode = False, None


def _dry_run_class(base: type) -> type:
    """Return a subclass of an argument class that starts nothing, and whose steps record their errors as findings."""
    steps = {
        name: _recording(step)
        for name in dir(base)
        if name.startswith(("__post_init__", "_init_", "_check_", "_process_"))
        and inspect.isfunction(step := inspect.getattr_static(base, name))
    }
    steps |= dict.fromkeys(_SKIPPED_STEPS, lambda *_: None)
    steps["_init_model_info"] = functools.partialmethod(_find_model, base._init_model_info)  # type: ignore
    return type(base.__name__, (base,), steps | {"is_dry_run": True})


def _recording(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of ms-swift's validation steps, so that an exception becomes a finding in `args.findings`."""

    def run(args: Arguments, *others: object) -> Any:
        try:
            return step(args, *others)
        except OmniGRPOError as problem:
            args.findings.append(error("refused", str(problem)))
        except Exception as problem:
            needs_the_model = isinstance(problem, AttributeError) or "torch_dtype" in str(problem)
            if needs_the_model and args.model and args.model_info is None:
                return None  # it would only repeat that the model is missing
            line = traceback.extract_tb(problem.__traceback__)[-1].line  # a bare assertion has no message
            text = cause(problem) if str(problem) else f"`{line}` fails."
            remedy = "Change the keys that it names."
            args.findings.append(error("refused", f"ms-swift refuses the recipe: {text}", remedy))

    return run


def _find_model(args: Arguments, original: Callable[[Arguments], Any]) -> Any:
    """Read the model's config into `args`, or record why that fails, and return the dtype.

    For a hub id, ms-swift fetches the small files and no weights.
    """
    path = Path(args.model).expanduser()
    is_id = not path.exists() and args.model.count("/") == 1 and not args.model.startswith((".", "/", "~"))
    is_id = is_id and not Path(path.parts[0]).is_dir()
    bare = copy(args)
    del bare.model_info, bare.model_meta, bare.model_dir  # ms-swift tells by `hasattr` whether it has met the model
    try:
        if is_id or (path / "config.json").is_file():
            dtype = within(_HUB_TIMEOUT, "Fetching it", lambda: original(bare))
            vars(args).update(vars(bare), from_hub=is_id, model=bare.model_dir)  # or later steps ask the hub again
            return dtype
        args.findings.append(_no_model(path))
    except Exception as problem:
        skipped = "The checks of its heads, its tensors and the rows' media and lengths were skipped."
        if is_id:
            text = f"The config of {args.model} could not be fetched: {cause(problem)} {skipped}"
            args.findings.append(warning("skipped", text, "Check the id and the network, or give a local folder."))
        else:
            text = f"ms-swift cannot read the model {args.model}: {cause(problem)} {skipped}"
            args.findings.append(error("model", text, "Fix its config.json, or set model_type."))
    return args.torch_dtype


def _no_model(path: Path) -> Finding:
    if not path.exists():
        return error("model", f"The model {path} does not exist.", f"Relative paths start at {Path.cwd()}.")
    remedy = "Name the folder that holds config.json and the weights."
    if (path / "adapter_config.json").is_file():
        remedy = "It is a LoRA adapter: name it in `adapters`, and its base in `model`."
    elif (path / "latest_checkpointed_iteration.txt").is_file():
        remedy = "It is in Megatron's format: convert it with `megatron export --to_hf true`."
    return error("model", f"The model {path} has no config.json.", remedy)
