"""Fixes ms-swift's requests to vLLM: the prompt's encoding, and the tokens that may be sampled."""

import inspect
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.media.probe import untruncated
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.rollout.engine_input import (
    PROMPT,
    check_media_limits,
    difference_from_vllm,
    engine_input,
    sent_once,
)
from swift_omni_grpo.utils.upstream import logger, resolve, wrap

if TYPE_CHECKING:
    from swift.infer_engine import AdapterRequest, VllmEngine
    from swift.infer_engine.protocol import RequestConfig
    from swift.template import StdTemplateInputs, Template
    from vllm import SamplingParams
    from vllm.config import ModelConfig

_ENGINE = "swift.infer_engine.vllm_engine:VllmEngine"


@patch(f"{_ENGINE}._add_request", "ms-swift 4.6 with vLLM 0.23, 0.32", "the two share one encoder")
def trainer_encoding(target: str) -> None:
    """The trainer and vLLM each encode a row's media, and get different prompts."""

    @wrap(f"{_ENGINE}._prepare_engine")
    def _start(original: Original, engine: "VllmEngine") -> None:
        original(engine)
        if spec_of(engine).reads_media and not spec_of(engine).packs_media:
            _attach_vllm_processor(engine.template, engine.engine.model_config)

    @wrap("swift.template:Template._encode_truncated")
    def _encode(original: Original, template: "Template", inputs: "StdTemplateInputs") -> Any:
        spec = spec_of(template)
        given = {kind for kind in ("image", "audio", "video") if getattr(inputs, f"{kind}s")}
        fits = spec.fits_vllm or (getattr(template, "fits_vllm", False) and given <= set(spec.kinds))
        if template.mode != "vllm" or not fits:
            return original(template, inputs)
        clone = untruncated(template)  # the trainer never truncates either
        clone.wants_bytes = True  # which `one_processor_pass` reads, and `pixels_as_bytes` makes up for
        encoded = original(clone, inputs)
        kept = {key: encoded.get(key) for key in ("input_ids", "labels", "length")}
        return {**kept, PROMPT: engine_input(template, encoded)}

    @wrap(target)
    def _add(
        original: Original,
        engine: "VllmEngine",
        inputs: dict[str, Any],
        params: "SamplingParams",
        request_id: str,
        adapter_request: "AdapterRequest | None" = None,
    ) -> Any:
        if PROMPT not in inputs:
            return original(engine, inputs, params, request_id, adapter_request=adapter_request)
        prompt = inputs[PROMPT]
        check_media_limits(engine, inputs)
        adapter_request = adapter_request or engine.default_adapter_request
        lora = engine._add_adapter(adapter_request) if adapter_request else None
        if inspect.isasyncgenfunction(getattr(engine.engine, "generate", None)):
            return engine.engine.generate(prompt, params, request_id, lora_request=lora)
        try:
            return engine.engine.add_request(request_id, sent_once(engine, prompt), params, lora_request=lora)
        except Exception:
            engine.engine.reset_mm_cache()  # it now lists items that the engine never got
            raise


def _attach_vllm_processor(template: "Template", model_config: "ModelConfig") -> None:
    """Attach vLLM's processor to the template, for its layout of media fields, and check that the encodings agree."""
    spec, registry = spec_of(template), resolve("vllm.multimodal:MULTIMODAL_REGISTRY")
    template.fits_vllm = False
    try:
        template.vllm_processor = registry.create_processor(model_config)  # without the cache that the engine mirrors
        difference = None if spec.fits_vllm else difference_from_vllm(template)
    except Exception as error:  # any family comes here, and vLLM may serve it well
        difference = f"a probe raised {type(error).__name__}: {error!s:.200}"
    template.fits_vllm = not difference
    if difference:
        logger.warning(
            f"vLLM's own processor encodes this model's media, since {difference}. Its tokens and log-probs are still "
            "compared with the trainer's. A ModelSpec with `vllm_fields` gives it the trainer's encoding."
        )


@wrapping(f"{_ENGINE}._prepare_generation_config", "ms-swift 4.6", "RequestConfig carries a logit bias")
def suppressed_tokens(original: Original, engine: "VllmEngine", request_config: "RequestConfig") -> "SamplingParams":
    """A sampled media placeholder crashes the trainer."""
    params = original(engine, request_config)
    suppressed = getattr(engine, "suppressed_token_ids", None)
    if suppressed and engine.engine.vllm_config.speculative_config:  # with which vLLM refuses a logit bias
        params.bad_words = engine.tokenizer.convert_ids_to_tokens(suppressed)
    elif suppressed:
        params.logit_bias = dict.fromkeys(suppressed, float("-inf"))
    return params
