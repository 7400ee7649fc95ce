"""Asks the installed vLLM what it can serve. vLLM is imported only where its version does not answer that."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from packaging.version import Version
from swift.model.model_meta import get_matched_model_meta
from swift.utils import json_parse_to_dict

from swift_omni_grpo.errors import HostError
from swift_omni_grpo.models import ModelSpec, spec_named, spec_of
from swift_omni_grpo.server.vllm_setup import require_native_model
from swift_omni_grpo.tools.doctor import vllm_rules as rules
from swift_omni_grpo.tools.doctor.findings import Finding, error, warning
from swift_omni_grpo.tools.doctor.vllm_rules import Engine
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import Arguments

_LEAST_BATCHED_TOKENS = 2048  # vLLM's smallest default for max_num_batched_tokens on a GPU or a CPU


def engine_of(args: "Arguments") -> Engine:
    """Return the engine that a server's arguments, or a trainer's in colocate mode, ask for."""
    if hasattr(args, "rlhf_type"):
        rank, quantization = args.lora_rank if args.tuner_type == "lora" else None, None
    else:
        rank = args.vllm_max_lora_rank
        quantization = args.vllm_quantization or getattr(getattr(args, "model_info", None), "quant_method", None)
    options = dict(json_parse_to_dict(args.vllm_engine_kwargs))
    return Engine(
        args.vllm_tensor_parallel_size,
        args.vllm_max_model_len,
        dict(json_parse_to_dict(args.vllm_limit_mm_per_prompt)),
        options,
        rank if args.vllm_enable_lora else None,
        args.vllm_enable_prefix_caching,
        quantization or options.get("quantization"),
    )


def config_of(args: "Arguments") -> dict[str, Any]:
    """Return the model's config.json, or an empty dict if there is none."""
    path = Path(args.model_dir or "", "config.json")
    return json.loads(path.read_bytes()) if args.model_dir and path.is_file() else {}


def spec_by_name(args: "Arguments") -> ModelSpec:
    """Return the model's spec, from its name alone if the hub could not be reached."""
    if args.model_meta:
        return spec_of(args)
    meta = get_matched_model_meta(args.model or "")
    return spec_named(args.model_type or getattr(meta, "model_type", ""))


def check_native(args: "Arguments", engine: Engine) -> Iterator[Finding]:
    """Check that vLLM is installed and has a native class for the model."""
    version, spec = versions.installed("vllm"), spec_by_name(args)
    if version is None:
        yield error("missing-package", "The recipe uses vLLM, which is not installed.", versions.INSTALL_TESTED)
    elif spec.first_vllm and Version(version).release < Version(spec.first_vllm).release:
        yield error(
            "vllm-support",
            f"vLLM {version} has no native class for {spec.title}, which needs {spec.first_vllm} or newer. It "
            "would fall back to its image-only Transformers backend, and crash on `_get_num_multimodal_tokens`.",
            versions.INSTALL_TESTED,
        )
    elif spec.first_vllm and "model_impl" in engine.options:
        try:
            require_native_model(spec, engine.options)
        except HostError as problem:
            yield error("vllm-support", str(problem))
    elif not spec.first_vllm and (names := config_of(args).get("architectures")):
        known = resolve("vllm:ModelRegistry").get_supported_archs()
        if not set(names) & set(known):
            yield warning(
                "vllm-support",
                f"vLLM {version} has no native class for {names[0]}, and would try its Transformers backend.",
                "Install a vLLM that lists this model.",
            )


def check_engine(args: "Arguments", engine: Engine) -> Iterator[Finding]:
    """Yield what would stop the engine as it loads: heads that cannot be split, or a LoRA that it cannot serve."""
    spec = spec_by_name(args)
    source = _source(spec)
    whole = {
        "audio": engine.media_limits.get("audio") == 0,
        "vision": engine.options.get("mm_encoder_tp_mode") == "data",
    }
    towers = tuple(tower for tower in spec.split_towers(source) if not whole[tower])
    yield from rules.check_heads(config_of(args), "vllm_tensor_parallel_size", engine.tensor_parallel, towers)
    if engine.lora_rank is None or versions.installed("vllm") is None:
        return
    if source and "SupportsLoRA" not in source:
        yield error("lora", f"vLLM {versions.installed('vllm')} has no LoRA for {spec.title}.", rules.MERGE)
    elif engine.lora_rank not in (ranks := get_args(resolve("vllm.config.lora:MaxLoRARanks"))):
        yield error(
            "lora",
            f"vLLM cannot be set up for a LoRA rank of {engine.lora_rank}.",
            f"Use one of {', '.join(map(str, ranks))}, or set vllm_enable_lora: false.",
        )


def _source(spec: ModelSpec) -> str:
    """Return the source code of vLLM's file for this model, or "". Importing it would take a quarter of a minute."""
    vllm = find_spec("vllm")
    if vllm is None or vllm.origin is None:
        return ""
    path = Path(vllm.origin).parent / "model_executor" / "models" / f"{spec.vllm_module}.py"
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def encoder_budget(args: "Arguments", engine: Engine, demand: int) -> int | None:
    """Return how many embeddings vLLM's encoder cache holds, or None if it surely holds `demand`."""
    if demand <= (engine.options.get("max_num_batched_tokens") or _LEAST_BATCHED_TOKENS):
        return None
    sizing = ("max_num_batched_tokens", "mm_processor_kwargs", "hf_overrides", "enable_chunked_prefill")
    config = resolve("vllm:EngineArgs")(
        model=args.model_dir,
        dtype=args.torch_dtype,
        max_model_len=engine.max_model_len,
        limit_mm_per_prompt=engine.media_limits,
        enforce_eager=True,
        mm_processor_cache_gb=0,
        **{name: engine.options[name] for name in sizing if name in engine.options},
    ).create_engine_config()
    budget = resolve("vllm.multimodal.encoder_budget:MultiModalBudget")
    return budget(config, resolve("vllm.multimodal:MULTIMODAL_REGISTRY")).encoder_cache_size
