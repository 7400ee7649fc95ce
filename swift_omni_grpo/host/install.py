"""Turns the plugin on. What depends on the command or the model waits until ms-swift has read its arguments."""

import os
from typing import Any

from swift_omni_grpo import __version__
from swift_omni_grpo.guards import flight_recorder
from swift_omni_grpo.host import cpu, endings, media, media_settings, template
from swift_omni_grpo.host.families import QWEN3, Family, family_of, has_known_media
from swift_omni_grpo.host.processor import install_proxy
from swift_omni_grpo.host.rewards import rewards
from swift_omni_grpo.host.short_audio import short_audio
from swift_omni_grpo.host.tables import solutions_as_typed
from swift_omni_grpo.host.trainer.seams import OVERRIDDEN
from swift_omni_grpo.host.vllm import engine
from swift_omni_grpo.media.settings import FILE
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor import at_startup
from swift_omni_grpo.utils import host as patching
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.caches import leave_read_only_home
from swift_omni_grpo.utils.host import patch, seam, wrap

_TRAINER = "swift_omni_grpo.host.trainer.trainer.OmniGRPOTrainer"


def install() -> None:
    """Make ms-swift use the plugin in this process. Calling it again does nothing."""
    endings.plain_errors()
    writable_caches()
    versions.require_swift_4(seam("swift:__version__"))
    if Settings.load().processor_proxy:
        install_proxy()
    rewards()
    solutions_as_typed()
    trainer()
    arguments_hook()
    template_hook()


@patch
def writable_caches() -> bool:
    """ms-swift 4.6, vLLM and Triton keep their caches in the home folder, and fail if that is read-only."""
    if folder := leave_read_only_home():
        seam("swift.utils:get_logger")().warning(
            f"The home folder is read-only, so caches go to {folder}. To keep them, or to use ModelScope's models "
            "in the home folder, set XDG_CACHE_HOME and MODELSCOPE_CACHE."
        )
    return folder is not None


@patch
def trainer() -> None:
    """Mends nothing: registers OmniGRPOTrainer."""
    seam("swift.trainers.trainer_factory:TrainerFactory.TRAINER_MAPPING")["grpo"] = _TRAINER


@patch
def arguments_hook() -> None:
    """Mends nothing: the first moment, in every `swift` and `megatron` command, at which the model is known.

    No weight has been loaded by then, and --model_kwargs has reached the environment.
    """

    @wrap("swift.arguments.base_args.model_args:ModelArguments.__post_init__")
    def _(original: Any, args: Any) -> None:
        original(args)
        if getattr(args, "is_dry_run", False):  # the doctor's, which builds no engine and no trainer
            _configure_media(args)
        elif hasattr(args, "external_plugins"):
            _announce(configure(args))
            if Settings.load().startup_checks:
                at_startup.check_arguments(args)


@patch
def template_hook() -> None:
    """Mends nothing: the same moment in a program that calls `get_template` and has no arguments."""

    @wrap("swift.template.templates.qwen:Qwen2_5OmniTemplate.init_processor")
    def _(original: Any, omni_template: Any, processor: Any) -> None:
        original(omni_template, processor)
        if processor is not None and (family := family_of(omni_template)):
            _read_media()
            _equal_inputs(family)


def configure(args: Any) -> list[str]:
    """Apply what these arguments call for. Returns notes for the start-up block."""
    settings, family = Settings.load(), family_of(args)
    serves = isinstance(args, seam("swift.arguments:RolloutArguments"))
    colocates = getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate"
    notes = _configure_media(args)
    if family:
        _equal_inputs(family)
        if getattr(args, "deepspeed", None):
            template.audio_tower_on_every_rank()
    if serves or colocates or getattr(args, "infer_backend", None) == "vllm":
        if family and settings.native_model_check:
            engine.require_native_model(family, seam("swift.utils:json_parse_to_dict")(args.vllm_engine_kwargs))
        engine.prepare_engines(family, settings)
    if serves:
        from swift_omni_grpo.host.server.launch import guarded_server
        from swift_omni_grpo.tools.doctor.profile import profile_route

        guarded_server()
        profile_route()
    if isinstance(args, seam("swift.arguments:RLHFArguments")) and args.rlhf_type == "grpo":
        for name in OVERRIDDEN:
            seam(f"swift.rlhf_trainers:GRPOTrainer.{name}")
        if settings.watchdog and not cpu.on_cpu():
            flight_recorder.enable()
    cpu.adapt_arguments_to_cpu(args)
    return notes


def _configure_media(args: Any) -> list[str]:
    notes: list[str] = []
    if has_known_media(args) and Settings.load().remember_media:
        notes = media_settings.restore(args)
        if FILE not in args.model_meta.additional_saved_files:  # so that `swift export` carries it over
            args.model_meta.additional_saved_files.append(FILE)
    if family_of(args):
        _read_media()  # the checkpoint may have had a say
    return notes


def _read_media() -> None:
    if Settings.load().media_engine:
        media.media_engine()
        media.one_processor_pass()
    else:
        media_settings.use_one_audio_reader()


def _equal_inputs(family: Family) -> None:
    if Settings.load().equal_inputs:
        template.whole_positions_in_generate()
        if family is QWEN3:
            short_audio()


def _announce(notes: list[str]) -> None:
    logger, hosts = seam("swift.utils:get_logger")(), versions.host_versions()
    changed = Settings.load().changed()
    lines = [
        f"swift-omni-grpo {__version__}",
        "versions: " + ", ".join(f"{name} {version}" for name, version in hosts.items()),
        "settings: " + (", ".join(f"{name}={value}" for name, value in changed.items()) or "all defaults"),
        "patches: " + ", ".join(patching.applied()),
        *notes,
    ]
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logger.info("\n  ".join(lines))
        for warning in versions.untested(hosts):
            logger.warning(warning)
