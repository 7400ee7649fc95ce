"""Runs the doctor's checks in order. A check that cannot run says so, and the others go on."""

import os
import runpy
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift.model import get_model_processor

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.patches import applied
from swift_omni_grpo.server.from_recipe import DEVICES
from swift_omni_grpo.settings import PREFIX, Settings
from swift_omni_grpo.tools.doctor import arguments, datasets, flags, machine, rewards, row_checks, servers, vllm_support
from swift_omni_grpo.tools.doctor.checkpoint import check_checkpoint
from swift_omni_grpo.tools.doctor.findings import Finding, cause, error, note, warning
from swift_omni_grpo.tools.doctor.memory import check_memory
from swift_omni_grpo.tools.doctor.model_fit import check_routing_replay, check_thinking
from swift_omni_grpo.tools.doctor.optimizations import list_optimizations
from swift_omni_grpo.tools.doctor.output_folder import check_output_folder
from swift_omni_grpo.tools.doctor.spelling import as_meant, command_of
from swift_omni_grpo.tools.doctor.vllm_rules import Engine, check_adapter, check_prefix_cache, check_takes_weights
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.overrides import environment
from swift_omni_grpo.utils.recipe import Recipe
from swift_omni_grpo.utils.upstream import PLUGIN_PATH

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import Arguments


def examine(recipe: Recipe, most_rows: int | None, progress: row_checks.Progress) -> Iterator[Finding]:
    """Yield the findings of all checks that need ms-swift.

    Call it in a process that has the recipe's variables, and that may be patched.
    """
    command = command_of(recipe)
    recipe = replace(recipe, values=as_meant(recipe))

    def step(stage: str, checks: Callable[[], Iterable[Finding]]) -> Generator[Finding, None, Any]:
        progress(stage, 0, None)
        try:
            return (yield from checks())
        except OmniGRPOError as problem:
            yield error("refused", str(problem))
        except Exception as problem:
            yield error(
                "check-failed",
                f"{stage} failed: {cause(problem)} The checks that depend on it were skipped.",
                "A run does the same, and would most likely fail there too.",
            )
        return None

    yield from _settings()
    values = yield from step("Reading the keys", lambda: flags.parse(command, recipe.values))
    if values is None:
        return
    yield from step("Loading the plugins", lambda: _plugins(values))
    args = yield from step("Settling the arguments", lambda: arguments.settle(command, values))
    if args is None:
        return
    trains = command != "swift rollout"
    if trains and "rlhf_type" not in recipe.values:
        yield warning("rlhf-type", "The recipe has no rlhf_type, so ms-swift would train DPO.", "Add rlhf_type: grpo.")
    yield from step("Checking the packages", lambda: machine.check_needs(args, command))
    template = None
    if args.model_info and hasattr(args, "template_meta"):
        yield from step("Reading the checkpoint's headers", lambda: _checkpoint(args))
        template = yield from step("Loading the tokenizer", lambda: _template(args))
    engines, taken = (yield from step("Checking the server", lambda: servers.find(recipe, args, template))) or ([], [])
    for one in engines:
        yield from step("Checking vLLM", lambda one=one: _engine(args, one, trains))  # type: ignore[misc]
    processes = yield from step("Counting the devices", lambda: machine.check_devices(args, command, taken))
    if not trains:
        return
    batch = processes and (yield from step("Checking the batch", lambda: machine.check_batch(args, command, processes)))
    yield from step("Checking the output folder", lambda: check_output_folder(args))
    yield from step("Checking the model", lambda: [*check_routing_replay(args), *check_thinking(args)])
    if batch and args.rlhf_type == "grpo":
        yield from step("Listing the optimizations", lambda: list_optimizations(args))
    yield from step("Checking the rewards", lambda: rewards.check_rewards(args))
    loaded = yield from step("Loading the data", lambda: datasets.load(args, recipe.path, batch))
    lengths = None
    if loaded:
        rows = loaded[:: -(-len(loaded) // most_rows)] if most_rows else loaded
        yield from step("Trying the rewards", lambda: rewards.check_scores(args, rows, progress))
        if template:
            lengths = yield from step(
                "Opening the rows", lambda: row_checks.check_rows(args, template, engines, rows, progress)
            )
    if batch and args.rlhf_type == "grpo":
        yield from step("Estimating the memory", lambda: check_memory(args, processes, engines, lengths or []))


def _settings() -> Iterator[Finding]:
    """Check each OMNI_GRPO_* variable on its own, so that all bad ones are named, and unset those."""
    for name in [name for name in os.environ if name.upper().startswith(PREFIX)]:
        try:
            with environment({name: os.environ[name]}):
                Settings.load()
        except ConfigError as problem:
            yield error("setting", str(problem))
            del os.environ[name]


def _plugins(values: dict[str, Any]) -> Iterator[Finding]:
    listed = any(Path(name).name == PLUGIN_PATH.name for name in values["external_plugins"])
    yield from arguments.import_plugins(values)
    if not (listed or applied() or DEVICES in os.environ):
        yield note(
            "plugin",
            "external_plugins does not load swift-omni-grpo. `omni-grpo train` and `omni-grpo serve` add it.",
            "For plain `swift` or `megatron`, add the file that `omni-grpo plugin-path` prints.",
        )
    runpy.run_path(str(PLUGIN_PATH))


def _checkpoint(args: "Arguments") -> Iterable[Finding]:
    if getattr(args, "mcore_model", None) or args.task_type != "causal_lm":  # other weights, or a new head
        return ()
    quantized = "quantization_config" in vllm_support.config_of(args)  # --quant_method loads plain weights
    return check_checkpoint(Path(args.model_dir), from_hub=args.from_hub, quantized=quantized)


def _template(args: "Arguments") -> Generator[Finding, None, Any]:
    try:
        # Not args.get_template() alone: with unsloth, it loads the weights.
        processor = get_model_processor(**args.get_model_kwargs(), load_model=False)[1]
        return args.get_template(processor)
    except Exception as problem:
        yield error(
            "processor",
            f"The tokenizer and processor cannot be set up: {cause(problem)} The rows' media were not checked.",
            "Check their files in the model's folder, and the values of media variables such as FPS.",
        )
    return None


def _engine(args: "Arguments", one: Engine, trains: bool) -> Iterator[Finding]:
    yield from vllm_support.check_native(args, one)
    if versions.installed("vllm"):
        yield from vllm_support.check_engine(args, one)
    if trains:
        yield from check_takes_weights(args, one)
    if trains and args.rlhf_type == "grpo":
        yield from check_prefix_cache(vllm_support.config_of(args), one, args.num_generations)
    if trains and one.lora_rank and args.tuner_type == "lora":
        yield from check_adapter(args, one.lora_rank, getattr(args.model_meta, "is_multimodal", False))
