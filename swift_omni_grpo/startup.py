"""Hooks the plugin into ms-swift. What depends on the command or the model waits until the arguments are read."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from swift.arguments import RLHFArguments, RolloutArguments
from swift.model import MODEL_MAPPING
from swift.rewards import ORM, orms
from swift.rollout import multi_turns
from swift.trainers import TrainerFactory
from swift.utils import import_external_file, json_parse_to_dict

from swift_omni_grpo import patches, rewards
from swift_omni_grpo.backends import megatron, transformers
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.guards import flight_recorder
from swift_omni_grpo.media import active_settings
from swift_omni_grpo.models import ModelSpec, spec_of
from swift_omni_grpo.patches import cpu, data_loading, families, media_decoding, saving
from swift_omni_grpo.patches.families import omni_template, token_counts
from swift_omni_grpo.patches.families.later_audio import later_audio
from swift_omni_grpo.patches.families.megatron_deepstack import deepstack_by_position
from swift_omni_grpo.patches.families.short_audio import short_audio
from swift_omni_grpo.patches.lora_targets import scoped_lora_targets
from swift_omni_grpo.patches.megatron_async import megatron_async_generate
from swift_omni_grpo.patches.megatron_padding import padding_is_no_row
from swift_omni_grpo.patches.reward_models import reward_model_template
from swift_omni_grpo.patches.reward_threads import daemon_reward_threads
from swift_omni_grpo.patches.rollout_server import bounded_handshake
from swift_omni_grpo.patches.sharding import experts_by_layer, towers_under_fsdp
from swift_omni_grpo.patches.tool_messages import one_end_marker
from swift_omni_grpo.server import vllm_setup
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tool_use import SCHEDULER
from swift_omni_grpo.tool_use.scheduler import OmniTools
from swift_omni_grpo.tools.doctor import at_startup
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.portability import stored_plugins
from swift_omni_grpo.utils.upstream import is_megatron, logger, on_cpu, replace, resolve, wrap
from swift_omni_grpo.weight_sync.unmerged import serve_unmerged

if TYPE_CHECKING:
    from swift.arguments import BaseArguments
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.template import Template
    from transformers import ProcessorMixin


@functools.cache
def hook_into_swift() -> None:
    """Register the trainer, rewards and scheduler with ms-swift, and apply the patches that need no arguments."""
    if Settings.load().processor_proxy:
        token_counts.install_proxy()
    rewards.subscribe(_publish)
    daemon_reward_threads()
    data_loading.solutions_as_typed()
    media_decoding.whole_audio()
    families.register_families()
    one_end_marker()
    multi_turns[SCHEDULER] = OmniTools
    TrainerFactory.TRAINER_MAPPING["grpo"] = "swift_omni_grpo.backends.transformers.step.OmniGRPOTrainer"
    wrap("swift.arguments.base_args.model_args:ModelArguments.__post_init__")(_on_arguments)
    wrap("swift.template:Template.init_processor")(_on_template)


def _publish(reward: rewards.Reward) -> None:
    """Register a reward with ms-swift, so that --reward_funcs can name it."""

    def call(self: ORM, completions: list[str], **columns: object) -> list[float | None]:
        return reward.score(completions, columns)

    async def call_async(self: ORM, completions: list[str], **columns: object) -> list[float | None]:
        return await reward.score_async(completions, columns)

    members = {"__call__": call_async if reward.is_async else call, "omni_reward": reward}
    orms[reward.name] = type(reward.name, (ORM,), members)  # ms-swift names a reward's metrics after its class


def _on_arguments(original: Callable[..., None], args: "BaseArguments") -> None:
    """Configure the plugin once ms-swift has processed the model's arguments.

    In every command, this is the first moment at which the model and --model_kwargs are known. No weight is loaded yet.
    """
    if getattr(args, "ckpt_dir", None) and args.load_args:  # before it looks up the model type
        for plugin in stored_plugins(Path(args.ckpt_dir), args.external_plugins):
            import_external_file(str(plugin))
    original(args)
    if getattr(args, "is_dry_run", False):  # the doctor's, which builds no engine and no trainer
        _configure_media(args)
    elif hasattr(args, "external_plugins"):
        settings, notes = configure(args)
        _announce(settings, notes)
        if settings.startup_checks:
            at_startup.check_arguments(args, settings)


def _on_template(original: Callable[..., None], template: "Template", processor: "ProcessorMixin") -> None:
    """Apply the media patches once a template has its processor, for a program that only calls `get_template`."""
    original(template, processor)
    if processor is not None and spec_of(template).reads_media:
        _patch_media(spec_of(template), Settings.load())


def configure(args: "BaseArguments") -> tuple[Settings, list[str]]:
    """Apply the patches that these arguments call for, and return the settings and notes for the start-up log."""
    hook_into_swift()  # a server's engine process begins here
    settings, notes = _configure_media(args)
    spec, serves = spec_of(args), isinstance(args, RolloutArguments)
    colocates = getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate"
    if args.model_meta and not getattr(args, "rlhf_type", None):  # so that `swift export` carries them over
        # A model that is known by its name gets a new copy of the registered entry each time that it is loaded.
        for meta in (args.model_meta, MODEL_MAPPING.get(args.model_meta.model_type, args.model_meta)):
            meta.additional_saved_files = list(dict.fromkeys([*meta.additional_saved_files, *active_settings.CARRIED]))
    if getattr(args, "deepspeed", None) and omni_template.audio_tower_on_every_rank.applies_to(spec):
        omni_template.audio_tower_on_every_rank()
    if getattr(args, "deepspeed", None) and args.model_info.is_moe_model:
        experts_by_layer()
    if getattr(args, "fsdp", None) and args.model_meta.is_multimodal:
        towers_under_fsdp()
    if getattr(args, "multi_turn_scheduler", None) == SCHEDULER and getattr(args, "rlhf_type", None):
        if not args.use_vllm:
            raise ConfigError(f"ms-swift runs a scheduler such as {SCHEDULER} only with vLLM. Add --use_vllm true.")
        # Each sampled turn brings its mask. ms-swift's choice for a scheduler would train a prompt's example answers.
        args.loss_scale = "last_round" if args.loss_scale in (None, "default") else args.loss_scale
    if getattr(args, "reward_model", None) and args.rlhf_type == "grpo":
        reward_model_template()
    if isinstance(args, RLHFArguments) and args.tuner_type == "lora" and spec.media_roles:
        scoped_lora_targets()
    if getattr(args, "merge_lora", False) and not is_megatron(args):
        saving.portable_merge(args.max_pixels)
    if (getattr(args, "to_hf", False) or getattr(args, "to_mcore", False)) and args.ckpt_dir:
        saving.portable_conversion()
    if serves or colocates or getattr(args, "infer_backend", None) == "vllm":
        if spec.first_vllm and settings.native_model_check:
            vllm_setup.require_native_model(spec, json_parse_to_dict(args.vllm_engine_kwargs))
        vllm_setup.prepare_engines(spec, settings)
        if settings.unmerged_lora and (serves or colocates):
            serve_unmerged(args, serves=serves)
    if serves:
        from swift_omni_grpo.server.processes import take_over
        from swift_omni_grpo.tools.doctor.profile import add_profile_route

        take_over(configure, settings)
        add_profile_route()
    if isinstance(args, RLHFArguments) and args.rlhf_type == "grpo":
        for name in transformers.OVERRIDDEN:
            resolve(f"swift.rlhf_trainers:GRPOTrainer.{name}")
    elif is_megatron(args) and args.rlhf_type == "grpo":
        notes += _take_over_megatron(args, settings)
    if getattr(args, "rlhf_type", None) == "grpo" and settings.watchdog and not on_cpu():
        flight_recorder.enable()
    cpu.adapt_arguments_to_cpu(args)
    return settings, notes


def _take_over_megatron(args: "MegatronRLHFArguments", settings: Settings) -> list[str]:
    """Put the plugin's Megatron trainer in the place of ms-swift's, and return notes for the start-up log.

    Megatron's pipeline has no registry of trainers. Unlike `swift rlhf`, it connects to the server after plugins have
    loaded, so its handshake can be patched.
    """
    if args.use_ray:
        return ["With --use_ray, ms-swift has another trainer, which gets no guard and no tower reuse."]
    for name in megatron.OVERRIDDEN:
        resolve(f"swift.megatron.trainers.grpo_trainer:MegatronGRPOTrainer.{name}")
    trainer = resolve("swift_omni_grpo.backends.megatron.step:OmniMegatronTrainer")
    replace("swift.megatron.trainers:MegatronGRPOTrainer", trainer)
    bounded_handshake(settings)
    padding_is_no_row()
    if args.async_generate:
        megatron_async_generate()
    if args.bridge_backend == "mcore-bridge":
        saving.default_rope()
        if settings.equal_inputs:
            deepstack_by_position()
    return []


def _configure_media(args: "BaseArguments") -> tuple[Settings, list[str]]:
    """Restore a checkpoint's media settings and apply the media patches. Return all settings, and notes for the log."""
    restores = getattr(args.model_meta, "is_multimodal", False) and Settings.load().remember_media
    notes = active_settings.restore(args) if restores else []
    settings = Settings.load()  # again, since a checkpoint may have set variables
    if spec_of(args).reads_media:
        _patch_media(spec_of(args), settings)
    return settings, notes


def _patch_media(spec: ModelSpec, settings: Settings) -> None:
    """Apply the patches with which a model's media are decoded and encoded."""
    active_settings.settings = settings
    if settings.media_engine:
        versions.require_torchvision()
        media_decoding.media_engine()
        media_decoding.one_processor_pass()
    else:
        # ms-swift picks this reader only with vLLM. Its other one resamples differently, and needs ffmpeg for a video.
        os.environ.setdefault(active_settings.AUDIO_BACKEND, "soundfile_pyav")
    for fix in (omni_template.whole_positions_in_generate, short_audio, later_audio):
        if settings.equal_inputs and fix.applies_to(spec):
            fix()


def _announce(settings: Settings, notes: list[str]) -> None:
    installed = versions.upstream_versions()
    lines = [
        f"swift-omni-grpo {versions.VERSION}",
        "versions: " + ", ".join(f"{name} {version}" for name, version in installed.items()),
        "settings: " + (", ".join(f"{name}={value}" for name, value in settings.changed().items()) or "all defaults"),
        "patches: " + ", ".join(patches.applied()),
        *notes,
    ]
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logger.info("\n  ".join(lines))
        for warning in versions.untested(installed):
            logger.warning(warning)
