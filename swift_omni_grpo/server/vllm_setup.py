"""Prepares ms-swift's vLLM engine, in whichever process builds one."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.models import ModelSpec, spec_of
from swift_omni_grpo.patches.vllm_requests import suppressed_tokens, trainer_encoding
from swift_omni_grpo.server.vllm_entry import patch_process
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.upstream import ACTIVE, resolve, wrap

if TYPE_CHECKING:
    from swift.infer_engine import GRPOVllmEngine, VllmEngine

_STOCK_EXTENSION = "swift.pipelines.infer.rollout.WeightSyncWorkerExtension"


def require_native_model(spec: ModelSpec, engine_kwargs: object) -> None:
    """Raise UpstreamError unless vLLM will serve the model with a native class.

    Without one, vLLM falls back to its Transformers backend, which takes images only.
    """
    if isinstance(engine_kwargs, dict) and engine_kwargs.get("model_impl") == "transformers":
        raise UpstreamError(
            f"vLLM's Transformers backend takes no audio or video, so it cannot serve {spec.title}. "
            "Remove model_impl from --vllm_engine_kwargs."
        )
    known = resolve("vllm:ModelRegistry").get_supported_archs()
    if not any(name.startswith(spec.stem) for name in known):
        raise UpstreamError(
            f"vLLM {versions.installed('vllm')} has no native class for {spec.title}, and would fall back to its "
            f"image-only Transformers backend. {spec.title} needs vLLM {spec.first_vllm} or newer. "
            + versions.INSTALL_TESTED
        )


def prepare_engines(spec: ModelSpec, settings: Settings) -> None:
    """Patch the vLLM engines that this process will build, and make their workers patch themselves."""
    os.environ[ACTIVE] = next(iter(spec.model_types), "other")
    patch_process(settings)
    _extend_workers(settings)
    suppressed_tokens()
    if settings.equal_inputs and spec.reads_media:
        trainer_encoding()


@functools.cache
def _extend_workers(settings: Settings) -> None:
    """Set the worker extension and the plugin's other engine options, just before an engine is built.

    A flag cannot do it, since `swift rollout` overwrites `worker_extension_cls`.
    """

    @wrap("swift.infer_engine.vllm_engine:VllmEngine._prepare_engine_kwargs")
    def _(
        original: Callable[..., None],
        engine: "VllmEngine",
        max_model_len: int | None,
        engine_kwargs: dict[str, Any] | None,
    ) -> None:
        engine_kwargs = dict(engine_kwargs or {})
        if engine_kwargs.get("worker_extension_cls") == _STOCK_EXTENSION:
            engine_kwargs["worker_extension_cls"] = "swift_omni_grpo.server.worker.RolloutWorker"
        elif spec_of(engine).reads_media:
            engine_kwargs.setdefault("worker_extension_cls", "swift_omni_grpo.server.patched_worker.PatchedWorker")
        if spec_of(engine).bidirectional:  # as vLLM does by itself on a GPU
            engine_kwargs["disable_chunked_mm_input"] = True
        sends_pixels = spec_of(engine).reads_media and settings.equal_inputs
        if sends_pixels and hasattr(resolve("vllm:EngineArgs"), "mm_device_do_normalize"):
            engine_kwargs["mm_device_do_normalize"] = False  # vLLM 0.32 would normalise them a second time
        if isinstance(engine, resolve("swift.infer_engine:GRPOVllmEngine")) and engine.model_info.is_moe_model:
            engine_kwargs = _for_trained_experts(engine, settings) | engine_kwargs
        original(engine, max_model_len, engine_kwargs)


def _for_trained_experts(engine: "GRPOVllmEngine", settings: Settings) -> dict[str, Any]:
    """Return the engine options for a mixture of experts whose weights will be synced."""
    options: dict[str, Any] = {"enable_return_routed_experts": True} if settings.routing_replay else {}
    # On all GPUs but Hopper, vLLM prefers FlashInfer's kernels, which reshape the experts so that no sync fits.
    is_quantised = engine.quantization or engine.model_info.quant_method
    if resolve("vllm.platforms:current_platform").is_cuda() and not is_quantised:
        options["moe_backend"] = "triton"
    return options
