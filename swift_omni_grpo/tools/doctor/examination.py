"""Runs the checks that need ms-swift, in order. A check that cannot run says so, and the others go on."""

import math
import os
import runpy
import traceback
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from swift.model import get_model_processor
from swift.template import Template
from swift.utils import import_external_file

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.patches import applied
from swift_omni_grpo.server.from_recipe import DEVICES
from swift_omni_grpo.settings import PREFIX, Settings
from swift_omni_grpo.tool_use import SCHEDULER
from swift_omni_grpo.tools.doctor import arguments, datasets, engine, machine, model_fit, rewards, servers
from swift_omni_grpo.tools.doctor.batch import check_batch
from swift_omni_grpo.tools.doctor.checkpoint import check_checkpoint
from swift_omni_grpo.tools.doctor.findings import Check, Fatal, Findings, Progress, cause, error, note, warning
from swift_omni_grpo.tools.doctor.memory import check_memory
from swift_omni_grpo.tools.doctor.output_folder import check_output_folder
from swift_omni_grpo.tools.doctor.row_checks import check_rows
from swift_omni_grpo.tools.doctor.run_config import Arguments, RunConfig
from swift_omni_grpo.tools.doctor.spelling import Command, command_of, respelled
from swift_omni_grpo.tools.doctor.tool_use import check_tools
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.recipe import Recipe
from swift_omni_grpo.utils.upstream import PLUGIN_PATH


def examine(recipe: Recipe, most_rows: int | None, progress: Progress) -> Findings:
    """Yield the findings of all checks that need ms-swift.

    Call it in a process that has the recipe's variables, and that may be patched.
    """
    command = command_of(recipe)
    recipe = replace(recipe, values=respelled(recipe))

    def step(stage: str, checks: Findings) -> Check[Any]:
        """Run a generator of findings and return its result, or None if it raises."""
        progress(stage, 0, None)
        try:
            return (yield from checks)
        except Fatal as problem:
            yield error(*problem.args)
        except OmniGRPOError as problem:
            yield error("refused", str(problem))
        except Exception as problem:
            yield error(
                "check-failed",
                f"{stage} failed: {cause(problem)} The checks that depend on it were skipped.",
                "A run does the same, and would most likely fail there too.",
            )

    yield from _check_settings()
    values = yield from step("Reading the keys", arguments.parse(command, recipe.values))
    if values is None:
        return
    yield from step("Loading the plugins", _load_plugins(values))
    run = yield from step("Validating the arguments", _configure(command, values))
    if run is None:
        return
    args, template = run.args, None
    is_grpo = run.trains and args.rlhf_type == "grpo"
    if run.trains and "rlhf_type" not in recipe.values:
        yield warning("rlhf-type", "The recipe has no rlhf_type, so ms-swift would train DPO.", "Add rlhf_type: grpo.")
    yield from step("Checking the packages", machine.check_needs(run))
    if args.model_info and hasattr(args, "template_meta"):
        yield from step("Reading the checkpoint's headers", check_checkpoint(run))
        template = yield from step("Loading the tokenizer", _load_template(args))
    engines, taken = (yield from step("Checking the server", servers.find(recipe, run, template))) or ([], [])
    for one in engines:
        yield from step("Checking vLLM", chain(engine.check_native(run, one), engine.check_engine(run, one)))
        if is_grpo:
            yield from step("Checking vLLM's prefix cache", engine.check_prefix_cache(run, one))
    processes = yield from step("Counting the devices", machine.check_devices(run, taken))
    if not run.trains:
        return
    batch = processes and (yield from step("Checking the batch", check_batch(run, processes.total)))
    yield from step("Checking the output folder", check_output_folder(vars(args)))
    yield from step("Checking the model", chain(model_fit.check_routing_replay(run), model_fit.check_thinking(run)))
    if is_grpo and batch and args.model_info:
        yield from step("Listing the optimizations", model_fit.list_optimizations(run, processes.total))
    if is_grpo:
        yield from step("Checking the rewards", rewards.check_rewards(args))
    rows = yield from step("Loading the data", datasets.load(args, recipe.path, batch))
    lengths = None
    if rows and most_rows:
        rows = dict(list(rows.items())[:: math.ceil(len(rows) / most_rows)])
    if rows and is_grpo:
        yield from step("Trying the rewards", rewards.check_scores(args, rows, progress))
    if rows and template and is_grpo and args.multi_turn_scheduler == SCHEDULER:
        context = min(filter(None, (one.max_model_len for one in engines)), default=None)
        rows = (yield from step("Checking the tools", check_tools(run, template, rows, context))) or rows
    if rows and template:
        lengths = yield from step("Opening the rows", check_rows(args, template, engines, rows, progress))
    if is_grpo and batch:
        yield from step("Estimating the memory", check_memory(run, processes, engines, lengths or []))


def _check_settings() -> Findings:
    """Check each OMNI_GRPO_* variable on its own, so that all bad ones are named, and unset those."""
    for name in [name for name in os.environ if name.upper().startswith(PREFIX)]:
        try:
            with environment({name: os.environ[name]}):
                Settings.load()
        except ConfigError as problem:
            yield error("setting", str(problem))
            del os.environ[name]


def _load_plugins(values: dict[str, Any]) -> Findings:
    """Import the plugins that `values` lists and then our own, and take them out of `values`."""
    names = [*values["external_plugins"], *values["custom_register_path"]]
    values["external_plugins"], values["custom_register_path"] = [], []
    for name in names:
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
    if not (PLUGIN_PATH.name in (Path(name).name for name in names) or applied() or DEVICES in os.environ):
        yield note(
            "plugin",
            "external_plugins does not load swift-omni-grpo. `omni-grpo train` and `omni-grpo serve` add it.",
            "For plain `swift` or `megatron`, add the file that `omni-grpo plugin-path` prints.",
        )
    runpy.run_path(str(PLUGIN_PATH))


def _configure(command: Command, values: dict[str, Any]) -> Check[RunConfig]:
    args = yield from arguments.validate(command, values)
    return RunConfig(args, Settings.load())  # only now has model_kwargs reached the environment


def _load_template(args: Arguments) -> Check[Template | None]:
    try:
        # Not args.get_template() alone: with unsloth, it loads the weights.
        return args.get_template(get_model_processor(**args.get_model_kwargs(), load_model=False)[1])
    except Exception as problem:
        yield error(
            "processor",
            f"The tokenizer and processor cannot be set up: {cause(problem)} The rows' media were not checked.",
            "Check their files in the model's folder, and the values of media variables such as FPS.",
        )
    return None
