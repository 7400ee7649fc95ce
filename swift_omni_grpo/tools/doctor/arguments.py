"""Runs ms-swift's validation of a run's arguments without starting anything, and carries on past a mistake."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable, Generator, Iterator
from copy import copy
from pathlib import Path
from typing import Any

from swift.model import MODEL_MAPPING
from swift.template import TEMPLATE_MAPPING
from swift.utils import import_external_file

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.patches.dry_run import dry_run
from swift_omni_grpo.tools.doctor.findings import Finding, cause, error, warning
from swift_omni_grpo.tools.doctor.flags import arguments_class
from swift_omni_grpo.tools.doctor.run_config import Arguments
from swift_omni_grpo.tools.doctor.spelling import Command
from swift_omni_grpo.utils.deadline import within
from swift_omni_grpo.utils.wording import suggestion

_HUB_TIMEOUT = 120
# These connect to a server, join a process group, claim a device, fetch weights or write to output_dir.
_LEFT_OUT = (
    "_init_external_vllm", "_init_device", "_init_ddp", "_check_device_count", "_init_adapters", "_add_version",
    "_init_result_path", "_init_swanlab",
)  # fmt: skip


def import_plugins(values: dict[str, Any]) -> Iterator[Finding]:
    """Import the plugins that `values` lists, yield their errors, and remove them from `values`."""
    for name in [*values["external_plugins"], *values["custom_register_path"]]:
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            yield error("plugin", f"The plugin {name} does not exist.", f"Relative paths start at {Path.cwd()}.")
            continue
        try:
            import_external_file(name)
        except (Exception, SystemExit) as problem:
            lines = [f.lineno for f in traceback.extract_tb(problem.__traceback__) if f.filename == str(path)]
            place = f"{name}, line {lines[-1]}," if lines else name
            yield error("plugin", f"The plugin {place} raised: {cause(problem)}", "Fix the file.")
    values["external_plugins"], values["custom_register_path"] = [], []


def validate(command: Command, values: dict[str, Any]) -> Generator[Finding, None, Any]:
    """Yield ms-swift's objections to `values`, and return the arguments as it completes them.

    Their `model_info` is None if the model's config could not be read.
    """
    args: Any = object.__new__(_dry(arguments_class(command)))
    vars(args).update(values, model_info=None, model_meta=None, model_dir=None, skip_megatron_init=True)
    args.findings = []
    yield from _names(args)
    for key in ("resume_from_checkpoint", "mcore_model", "mcore_adapter"):
        if (checkpoint := getattr(args, key, None)) and not Path(checkpoint).expanduser().is_dir():
            remedy = f"Name a checkpoint's folder. Relative paths start at {Path.cwd()}."
            yield error("resume", f"{key} {checkpoint} is no folder.", remedy)
            setattr(args, key, None)  # or ms-swift would stop here, and leave the rest unchecked
    if getattr(args, "vllm_mode", None) == "server" and not (args.vllm_server_host or args.vllm_server_base_url):
        yield error("server", "vllm_mode is server, and the recipe does not say where.", "Add vllm_server_host.")
        args.use_vllm, args.vllm_mode = False, None
    args.adapters = [adapter for adapter in args.adapters if os.path.isdir(adapter)]
    # ms-swift's complaint about a missing data set would end its other checks; datasets.load makes it instead.
    datasets, port = args.dataset, getattr(args, "port", None)
    args.dataset = datasets or (["-"] if command != "swift rollout" else [])
    dry_run()  # this one process is not the run's, so `machine` checks the ranks and devices instead
    _tolerant(arguments_class(command).__post_init__)(args)
    args.dataset, args.port = datasets, port
    if command == "swift rlhf":
        args._init_eval_strategy()  # in case a mistake ended the above early
    yield from args.findings
    return args


def _names(args: Arguments) -> Iterator[Finding]:
    """Report and drop an unknown model_type, template or tuner_type, so that ms-swift finds the right one itself."""
    known = {"model_type": list(MODEL_MAPPING), "template": list(TEMPLATE_MAPPING)}
    known["tuner_type"] = sorted(args.supported_tuners | {"lora_llm"})
    for key, names in known.items():
        if (name := getattr(args, key)) is not None and name not in names:
            yield error("bad-value", f"There is no {key} {name!r}.", suggestion(name, names, "Remove the key."))
            setattr(args, key, "lora" if key == "tuner_type" else None)


@functools.cache
def _dry(base: type) -> type:
    """Return a subclass of an argument class that starts nothing, and whose steps record their errors as findings."""
    steps = {
        name: _tolerant(step)
        for name in dir(base)
        if name.startswith(("_init_", "_check_", "_process_"))
        and inspect.isfunction(step := inspect.getattr_static(base, name))
    }
    steps |= dict.fromkeys(_LEFT_OUT, lambda *_: None)
    steps["_init_model_info"] = functools.partialmethod(_find_model, base._init_model_info)  # type: ignore
    return type(base.__name__, (base,), steps | {"is_dry_run": True})


def _tolerant(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of ms-swift's validation steps, so that an exception becomes a finding in `args.findings`."""

    def run(args: Arguments, *others: object) -> Any:
        try:
            return step(args, *others)
        except Exception as problem:
            # What trips over a model that is missing only repeats that finding.
            if not (args.model_info is None and args.model and _follows_from_no_model(problem)):
                ours = isinstance(problem, OmniGRPOError)
                text = str(problem) if ours else f"ms-swift refuses the recipe: {_explained(problem)}"
                args.findings.append(error("refused", text, "" if ours else "Change the keys that it names."))

    return run


def _follows_from_no_model(problem: Exception) -> bool:
    return isinstance(problem, AttributeError) or "torch_dtype" in str(problem)


def _explained(problem: Exception) -> str:
    """Return an exception's message, or its line of code if it is one of ms-swift's bare assertions."""
    if str(problem):
        return cause(problem)
    return f"`{traceback.extract_tb(problem.__traceback__)[-1].line}` fails."


def _find_model(args: Arguments, original: Callable[[Any], Any]) -> Any:
    """Read the model's config into `args`, or record why that fails, and return the dtype.

    For a hub id, ms-swift fetches the small files and no weights.
    """
    path = Path(args.model).expanduser()
    is_id = not path.exists() and args.model.count("/") == 1 and not args.model.startswith((".", "/", "~"))
    is_id = is_id and not Path(path.parts[0]).is_dir()
    try:
        if is_id or (path / "config.json").is_file():
            dtype = within(_HUB_TIMEOUT, "Fetching it", lambda: _read_model(args, original))
            args.from_hub, args.model = is_id, args.model_dir  # or each later step asks the hub again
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


def _read_model(args: Arguments, original: Callable[[Any], Any]) -> Any:
    """Run ms-swift's step on a copy without our placeholders: it tells by `hasattr` whether it has met the model."""
    bare = copy(args)
    del bare.model_info, bare.model_meta, bare.model_dir
    dtype = original(bare)
    vars(args).update(vars(bare))
    return dtype


def _no_model(path: Path) -> Finding:
    if not path.exists():
        return error("model", f"The model {path} does not exist.", f"Relative paths start at {Path.cwd()}.")
    remedy = "Name the folder that holds config.json and the weights."
    if (path / "adapter_config.json").is_file():
        remedy = "It is a LoRA adapter: name it in `adapters`, and its base in `model`."
    elif (path / "latest_checkpointed_iteration.txt").is_file():
        remedy = "It is in Megatron's format: convert it with `megatron export --to_hf true`."
    return error("model", f"The model {path} has no config.json.", remedy)
