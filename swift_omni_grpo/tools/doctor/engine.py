"""Checks a vLLM engine's settings against the model, the trainer and the installed vLLM.

vLLM is imported only where its version and its source code do not give the answer.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from packaging.version import Version
from swift.utils import json_parse_to_dict

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.server.vllm_setup import require_native_model
from swift_omni_grpo.tools.doctor.findings import Findings, attempt, error, note, warning
from swift_omni_grpo.tools.doctor.parallelism import check_heads
from swift_omni_grpo.tools.doctor.run_config import Arguments, RunConfig
from swift_omni_grpo.utils import versions
from swift_omni_grpo.utils.upstream import resolve
from swift_omni_grpo.weight_sync.formats import unfit_format

_LEAST_BATCHED_TOKENS = 2048  # vLLM's smallest default for max_num_batched_tokens on a GPU or a CPU
_MERGE = "Set vllm_enable_lora: false; the adapter is then merged into the weights that vLLM gets."


@dataclass(frozen=True)
class Engine:
    """The settings of a vLLM engine: a colocated one, one that the recipe describes, or a running server's."""

    tensor_parallel: int
    max_model_len: int | None
    media_limits: dict[str, Any]
    options: dict[str, Any]  # vllm_engine_kwargs
    lora_rank: int | None  # the most that it serves; None without vllm_enable_lora
    prefix_cache: bool | None = None  # None leaves it to vLLM
    quantization: str | None = None


def engine_of(args: Arguments) -> Engine:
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


def check_native(run: RunConfig, engine: Engine) -> Findings:
    """Check that vLLM is installed and has a native class for the model."""
    version, spec = versions.installed("vllm"), run.spec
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
        yield from attempt("vllm-support", require_native_model, spec, engine.options)
    elif not spec.first_vllm and (names := run.model_config.get("architectures")):
        known = resolve("vllm:ModelRegistry").get_supported_archs()
        if not set(names) & set(known):
            yield warning(
                "vllm-support",
                f"vLLM {version} has no native class for {names[0]}, and would try its Transformers backend.",
                "Install a vLLM that lists this model.",
            )


def check_engine(run: RunConfig, engine: Engine) -> Findings:
    """Yield what would stop the engine as it loads, or as it gets the trainer's weights."""
    source = _model_source(run.spec.vllm_module)
    whole = {
        "audio": engine.media_limits.get("audio") == 0,
        "vision": engine.options.get("mm_encoder_tp_mode") == "data",
    }
    towers = tuple(tower for tower in run.spec.split_towers(source) if not whole[tower])
    yield from check_heads(run.model_config, "vllm_tensor_parallel_size", engine.tensor_parallel, towers)
    if run.trains:
        yield from _check_sync(run.args, engine)
    if run.trains and engine.lora_rank and run.args.tuner_type == "lora":
        yield from _check_adapter(run.args, engine.lora_rank, run.is_multimodal)
    if engine.lora_rank is None or versions.installed("vllm") is None:
        return
    if source and "SupportsLoRA" not in source:
        yield error("lora", f"vLLM {versions.installed('vllm')} has no LoRA for {run.spec.title}.", _MERGE)
    elif engine.lora_rank not in (ranks := get_args(resolve("vllm.config.lora:MaxLoRARanks"))):
        yield error(
            "lora",
            f"vLLM cannot be set up for a LoRA rank of {engine.lora_rank}.",
            f"Use one of {', '.join(map(str, ranks))}, or set vllm_enable_lora: false.",
        )


def _check_sync(args: Arguments, engine: Engine) -> Findings:
    """Check that the engine's quantization and MoE backend allow a weight sync."""
    if args.model_info and (problem := unfit_format(engine.quantization, args.model_info, args)):
        cause, _, remedy = problem.partition(". ")
        yield error("quantization", f"{cause}.", remedy)
    if str(engine.options.get("moe_backend")).replace("-", "_") == "flashinfer_trtllm":
        yield error(
            "moe-backend",
            "FlashInfer's TensorRT-LLM kernels reshape the experts as they load, so no sync fits afterwards.",
            "Remove moe_backend from vllm_engine_kwargs; the plugin then picks triton.",
        )


def _check_adapter(args: Arguments, most_rank: int, multimodal: bool) -> Findings:
    """Check that an engine which gets the trainer's LoRA as an unmerged adapter can serve it."""
    if args.lora_rank > most_rank:
        yield error(
            "lora",
            f"lora_rank {args.lora_rank} is above the server's vllm_max_lora_rank {most_rank}.",
            "Raise vllm_max_lora_rank on the server.",
        )
    for key, plain in (("use_dora", False), ("modules_to_save", []), ("lora_bias", "none")):
        if getattr(args, key, plain) != plain:
            yield error("lora", f"vLLM cannot serve an adapter with {key}.", _MERGE)
    if multimodal and not (args.freeze_vit and args.freeze_aligner):
        yield warning(
            "lora",
            "LoRA trains the towers (freeze_vit or freeze_aligner is false), and vLLM applies an adapter to the "
            "language model alone, so rollouts would not come from the policy.",
            _MERGE,
        )


def check_prefix_cache(run: RunConfig, engine: Engine) -> Findings:
    """Report a prefix cache that is off, since only through it do a group's requests share their prompt in vLLM."""
    group, text = run.args.num_generations, config_parts(run.model_config)["text"]
    wanted = engine.options.get("enable_prefix_caching") if engine.prefix_cache is None else engine.prefix_cache
    cost = f"so it prefills each prompt {group} times, once for each completion, and holds {group} copies of it."
    if group > 1 and wanted is False:
        yield warning("prefix-cache", f"vLLM's prefix cache is off, {cost}", "Set vllm_enable_prefix_caching: true.")
    elif group > 1 and wanted is None and "linear_attention" in (text.get("layer_types") or ()):
        yield note(
            "prefix-cache",
            f"vLLM leaves its prefix cache off for a model with recurrent layers, {cost}",
            "vllm_enable_prefix_caching: true turns it on. vLLM calls that experimental for such models.",
        )


def _model_source(module: str) -> str:
    """Return the source code of one of vLLM's model files, or "". Importing it would take a quarter of a minute."""
    vllm = find_spec("vllm")
    if vllm is None or vllm.origin is None:
        return ""
    path = Path(vllm.origin).parent / "model_executor" / "models" / f"{module}.py"
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def encoder_budget(args: Arguments, engine: Engine, demand: int) -> int | None:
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
