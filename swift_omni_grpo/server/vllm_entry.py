"""Gets the plugin into vLLM's own processes, which never load ms-swift's plugins."""

import os

from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.upstream import ACTIVE


def register() -> None:
    """Patch this vLLM process if the plugin started it, which an environment variable tells.

    This is the `vllm.general_plugins` entry point, so it runs in every vLLM of the installation.
    """
    if not os.environ.get(ACTIVE):
        return
    patch_process(Settings.load())
    if "SWIFT_ROLLOUT_DP_RANK" in os.environ:  # a process of `swift rollout`
        from swift_omni_grpo.utils.processes import die_with_parent
        from swift_omni_grpo.utils.stacks import answer_stack_requests

        die_with_parent()
        answer_stack_requests()


def patch_process(settings: Settings) -> None:
    """Apply the patches that vLLM needs in this process, for the model that the environment names."""
    from swift_omni_grpo.models import spec_named
    from swift_omni_grpo.patches import cpu, vllm_pixels, vllm_processes
    from swift_omni_grpo.patches.families import short_audio, token_counts, vllm_positions

    cpu.adapt_vllm_to_cpu()
    vllm_processes.reserved_ports()
    vllm_processes.lost_wakeup()
    if settings.processor_proxy:
        token_counts.install_proxy()
    spec = spec_named(os.environ.get(ACTIVE))
    if settings.equal_inputs and spec.packs_media:
        vllm_pixels.pixels_as_bytes()
    for fix in (
        vllm_positions.reference_positions,
        vllm_positions.video_positions,
        vllm_positions.interleaved_embeddings,
        short_audio.short_audio_in_vllm,
    ):
        if settings.equal_inputs and fix.applies_to(spec):
            fix()
