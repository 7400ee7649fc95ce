"""Prepares ms-swift's vLLM engine, in whichever process builds one."""

import os
from typing import Any

from swift_omni_grpo.errors import HostError
from swift_omni_grpo.host.families import Family, family_of
from swift_omni_grpo.host.vllm import entry, prompt, video_markers
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.host import patch, seam, wrap

_ENGINE = "swift.infer_engine.vllm_engine:VllmEngine"
_STOCK_EXTENSION = "swift.pipelines.infer.rollout.WeightSyncWorkerExtension"


def require_native_model(family: Family, engine_kwargs: Any) -> None:
    """Without a native class vLLM falls back to its Transformers backend, which takes images only."""
    if isinstance(engine_kwargs, dict) and engine_kwargs.get("model_impl") == "transformers":
        raise HostError(
            f"vLLM's Transformers backend takes no audio or video, so it cannot serve {family.title}. "
            "Remove model_impl from --vllm_engine_kwargs."
        )
    known = seam("vllm:ModelRegistry").get_supported_archs()
    if not any(name.startswith(family.stem) for name in known):
        raise HostError(
            f"vLLM {versions.installed('vllm')} has no native class for {family.title}, and would fall back to its "
            f"image-only Transformers backend. {family.title} needs vLLM {family.first_vllm} or newer. "
            + versions.INSTALL_TESTED
        )


def prepare_engines(family: Family | None, settings: Settings) -> None:
    os.environ[entry.ACTIVE] = "omni" if family else "other"
    entry.patch_process()
    worker_extension()
    barred_tokens()
    if family and settings.equal_inputs:
        prompt.trainer_encoding()
    elif settings.equal_inputs:
        video_markers.outer_video_markers()


@patch
def worker_extension() -> None:
    """Mends nothing: the way into vLLM's workers. `swift rollout` overwrites the setting that would do it."""

    @wrap(f"{_ENGINE}._prepare_engine_kwargs")
    def _(original: Any, engine: Any, max_model_len: int | None, engine_kwargs: dict[str, Any] | None) -> None:
        engine_kwargs = dict(engine_kwargs or {})
        if engine_kwargs.get("worker_extension_cls") == _STOCK_EXTENSION:
            engine_kwargs["worker_extension_cls"] = "swift_omni_grpo.host.vllm.worker.RolloutWorker"
        elif family_of(engine):
            engine_kwargs.setdefault("worker_extension_cls", "swift_omni_grpo.host.vllm.patched.PatchedWorker")
        original(engine, max_model_len, engine_kwargs)


@patch
def barred_tokens() -> None:
    """A sampled media placeholder crashes the trainer. Can go when ms-swift's RequestConfig carries a logit bias."""

    @wrap(f"{_ENGINE}._prepare_generation_config")
    def _(original: Any, engine: Any, request_config: Any) -> Any:
        params = original(engine, request_config)
        if barred := getattr(engine, "barred_token_ids", None):
            params.logit_bias = dict.fromkeys(barred, float("-inf"))
        return params
