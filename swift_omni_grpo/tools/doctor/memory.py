"""Estimates a trainer rank's memory from the model's config, the recipe and its rows. docs/doctor.md has the method."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
import torch

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.engine import Engine
from swift_omni_grpo.tools.doctor.findings import MEMORY, Finding, note, warning
from swift_omni_grpo.tools.doctor.machine import Processes
from swift_omni_grpo.tools.doctor.run_config import RunConfig, TrainerArguments
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.wording import plural

_LIBRARIES = 1.25e9  # Python, torch and ms-swift
_CUDA = 1.5e9  # its context, kernels and NCCL's buffers
_USUAL_PROMPT = 2048


@dataclass
class Estimate:
    """One rank's device and host memory, in bytes, by what takes it."""

    device: dict[str, float] = field(default_factory=dict)
    host: dict[str, float] = field(default_factory=lambda: {"libraries": _LIBRARIES})


def check_memory(run: RunConfig, processes: Processes, engines: list[Engine], lengths: list[int]) -> Iterator[Finding]:
    """Estimate a rank's memory for the longest prompt that would be trained on, and warn if it does not fit.

    `lengths` are the prompt lengths of the rows that were read.
    """
    if run.meta_model is None:
        yield note(MEMORY, "Not estimated: that takes a config.json whose class transformers 5 has.")
        return
    prompt, basis = _longest_prompt(run.args, engines, lengths)
    found, gpu = _estimate(run, processes.total, prompt), not run.on_cpu
    places = {"GPU": found.device | {"CUDA": _CUDA}, "host": found.host} if gpu else {"host": found.device | found.host}
    lines = [
        f"{_gb(sum(parts.values()))} of {place} memory a rank: {_listed(parts)}" for place, parts in places.items()
    ]
    lines.append(
        f"For prompts of {prompt:,} tokens ({basis}), without the towers' activations. It is unchecked on a GPU."
    )
    yield note(MEMORY, "\n".join(lines))
    have = {"host": psutil.virtual_memory().total / processes.per_node}
    if gpu and torch.cuda.is_available():
        have["GPU"] = torch.cuda.get_device_properties(0).total_memory
    for place, room in have.items():
        if (needed := sum(places[place].values())) > room and gpu == torch.cuda.is_available():
            yield warning(
                "out-of-memory",
                f"A rank needs about {_gb(needed)} of {place} memory, and this machine has {_gb(room)} for each.",
                "Use LoRA, ZeRO-3 on more GPUs, gradient checkpointing, or shorter prompts.",
            )


def _longest_prompt(args: TrainerArguments, engines: list[Engine], lengths: list[int]) -> tuple[int, str]:
    """Return the longest prompt's token count, and where that figure comes from.

    Rows that are over a limit do not count, since a run replaces them.
    """
    limits = [engine.max_model_len for engine in engines] + [args.max_length] * (args.truncation_strategy == "delete")
    limit = min(filter(None, limits), default=math.inf)
    if fitting := [length for length in lengths if length <= limit]:
        return max(fitting), f"the longest of {plural(len(fitting), 'row')}"
    bound = min(filter(None, (args.max_length, getattr(args, "vllm_max_model_len", None))), default=0)
    if 0 < bound < (args.model_info.max_model_len or 0):
        return bound, "the recipe's limit, since no row was measured"
    return _USUAL_PROMPT, "a guess, since no row was measured"


def _estimate(run: RunConfig, ranks: int, prompt: int) -> Estimate:
    """Return the memory of one of `ranks` ranks, for prompts of `prompt` tokens."""
    args, spec, model = run.args, run.spec, run.meta_model
    size = (args.torch_dtype or torch.bfloat16).itemsize
    core = spec.core(model)
    towers = spec.towers(model) if spec.reads_media else ()
    total, frozen = _count(core), sum(map(_count, towers)) * args.freeze_vit
    is_full = args.tuner_type == "full"
    linear = [one for one in spec.language_model(model).modules() if isinstance(one, torch.nn.Linear)]
    adapter = args.lora_rank * sum(one.in_features + one.out_features for one in linear)  # LoRA's default targets
    trained = total - frozen if is_full else adapter
    bits = args.model_info.quant_bits or 8 * size
    quantized = sum(map(_count, linear)) if args.quant_method else total  # on loading, only these layers are
    stored = quantized * bits / 8 + (total - quantized) * size
    weights: dict[str, float] = {"weights": stored, "reference": stored * bool(is_full and getattr(args, "beta", 0))}
    found = (_under_megatron if is_megatron(args) else _under_transformers)(args, core, weights, trained, size, ranks)
    found.device["activations"] = _activations(run, prompt, size)
    if args.use_vllm and args.vllm_mode == "colocate":
        served = stored / args.vllm_tensor_parallel_size
        if args.sleep_level:  # it is awake only while there are no activations
            found.host["vLLM asleep"] = served if args.sleep_level == 1 else 0
            served = max(served - found.device["activations"], 0)
        found.device["vLLM's weights, before its cache"] = served
    return found


def _under_transformers(
    args: TrainerArguments, core: torch.nn.Module, weights: dict[str, float], trained: int, size: int, ranks: int
) -> Estimate:
    zero = (args.deepspeed if isinstance(args.deepspeed, dict) else {}).get("zero_optimization", {})
    stage = 3 if getattr(args, "fsdp", None) else zero.get("stage", 0)
    each = size if args.tuner_type == "full" or zero else 4  # peft keeps an adapter in fp32
    # AdamW's two moments have the weights' dtype. DeepSpeed's are fp32, beside an fp32 copy.
    state = {"gradients": trained * each / (ranks if stage > 1 else 1)}
    state["optimizer"] = trained * (12 if zero else 2 * each) / (ranks if stage else 1)
    weights = {name: amount / (ranks if stage == 3 else 1) for name, amount in weights.items()}
    found = Estimate()
    for key, parts in (("offload_param", weights), ("offload_optimizer", state)):
        (found.host if (zero.get(key) or {}).get("device") == "cpu" else found.device).update(parts)
    if stage == 3:
        found.device["gathered layers"] = 2 * size * max(weight.numel() for weight in core.parameters())
    return found


def _under_megatron(
    args: TrainerArguments, core: torch.nn.Module, weights: dict[str, float], trained: int, size: int, ranks: int
) -> Estimate:
    """Estimate for Megatron, whose gradients are fp32 and whose optimizer spreads three fp32 copies over all ranks."""
    stages = args.pipeline_model_parallel_size
    experts = sum(weight.numel() for name, weight in core.named_parameters() if ".experts." in name)
    share = experts / _count(core)
    per_expert = args.expert_model_parallel_size * (args.expert_tensor_parallel_size or 1)
    mine = (share / per_expert + (1 - share) / args.tensor_model_parallel_size) / stages
    found = Estimate({name: amount * mine for name, amount in weights.items()} | {"gradients": 4 * trained * mine})
    (found.host if args.optimizer_cpu_offload else found.device)["optimizer"] = 12 * trained / ranks
    return found


def _activations(run: RunConfig, prompt: int, size: int) -> float:
    args, text, megatron = run.args, config_parts(run.model_config)["text"], is_megatron(run.args)
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    inner = (
        text.get("num_experts_per_tok", 0) * (text.get("moe_intermediate_size", 0) + width) or text["intermediate_size"]
    )
    rows = args.micro_batch_size if megatron else args.per_device_train_batch_size
    shares = not megatron and run.settings.shared_prefix and not run.is_opaque
    tokens = prompt * (-(-rows // args.num_generations) if shares else rows) + rows * args.max_completion_length
    layer = 12 * width + 4 * inner  # what a layer keeps for its backward pass, a token
    recomputes = args.recompute_granularity == "full" if megatron else args.gradient_checkpointing
    kept = layers * width + 2 * layer if recomputes else (layers + 1) * layer
    logits = 0 if shares else 2 * text["vocab_size"]  # chunked log-probs never hold them
    return tokens * (kept + logits) * size / (args.tensor_model_parallel_size if megatron else 1)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _listed(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {amount / 1e9:.1f}" for name, amount in parts.items() if amount)


def _gb(amount: float) -> str:
    return f"{amount / 1e9:.1f} GB"
