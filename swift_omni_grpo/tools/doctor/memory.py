"""Estimates a trainer rank's memory from the model's config, the recipe and its rows. docs/doctor.md has the method."""

import math

import psutil
import torch

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.engine import Engine
from swift_omni_grpo.tools.doctor.findings import MEMORY, Findings, note, warning
from swift_omni_grpo.tools.doctor.machine import Processes
from swift_omni_grpo.tools.doctor.run_config import RunConfig, TrainerArguments
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.wording import plural

Parts = dict[str, float]  # bytes, by what takes them

_LIBRARIES = 1.25e9  # Python, torch and ms-swift
_CUDA = 1.5e9  # its context, kernels and NCCL's buffers
_USUAL_PROMPT = 2048


def check_memory(run: RunConfig, processes: Processes, engines: list[Engine], lengths: list[int]) -> Findings:
    """Estimate a rank's memory for the longest prompt that would be trained on, and warn if it does not fit.

    `lengths` are the prompt lengths of the rows that were read.
    """
    if run.meta_model is None:
        yield note(MEMORY, "Not estimated: that takes a config.json whose class transformers 5 has.")
        return
    prompt, basis = _longest_prompt(run.args, engines, lengths)
    device, host = _estimate(run, processes.total, prompt)
    places = {"host": device | host} if run.on_cpu else {"GPU": device | {"CUDA": _CUDA}, "host": host}
    available = {"host": psutil.virtual_memory().total / processes.per_node}
    if not run.on_cpu and torch.cuda.is_available():
        available["GPU"] = torch.cuda.get_device_properties(0).total_memory
    text = ""
    for place, parts in places.items():
        needed = f"{sum(parts.values()) / 1e9:.1f} GB of {place} memory"
        listed = ", ".join(f"{name} {amount / 1e9:.1f}" for name, amount in parts.items() if amount)
        text += f"{needed} a rank: {listed}\n"
        if run.on_cpu != torch.cuda.is_available() and sum(parts.values()) > available[place]:
            yield warning(
                "out-of-memory",
                f"A rank needs about {needed}, and this machine has {available[place] / 1e9:.1f} GB for each.",
                "Use LoRA, ZeRO-3 on more GPUs, gradient checkpointing, or shorter prompts.",
            )
    text += f"For prompts of {prompt:,} tokens ({basis}), without the towers' activations. It is unchecked on a GPU."
    yield note(MEMORY, text)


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


def _estimate(run: RunConfig, ranks: int, prompt: int) -> tuple[Parts, Parts]:
    """Return the device and the host memory of one of `ranks` ranks, for prompts of `prompt` tokens."""
    args, spec, model = run.args, run.spec, run.meta_model
    size, is_full = (args.torch_dtype or torch.bfloat16).itemsize, args.tuner_type == "full"
    towers = spec.towers(model) if spec.reads_media else ()
    total, frozen = _count(spec.core(model)), sum(map(_count, towers)) * args.freeze_vit
    linear = [one for one in spec.language_model(model).modules() if isinstance(one, torch.nn.Linear)]
    adapter = args.lora_rank * sum(one.in_features + one.out_features for one in linear)  # LoRA's default targets
    bits = args.model_info.quant_bits or 8 * size
    quantized = sum(map(_count, linear)) if args.quant_method else total  # on loading, only these layers are
    stored = quantized * bits / 8 + (total - quantized) * size
    weights = {"weights": stored, "reference": stored if is_full and args.beta else 0}
    shard = _shard_by_megatron if is_megatron(args) else _shard_by_zero
    device, host = shard(run, weights, total - frozen if is_full else adapter, size, ranks)
    device["activations"] = _activations(run, prompt) * size
    if args.use_vllm and args.vllm_mode == "colocate":
        served = stored / args.vllm_tensor_parallel_size
        if args.sleep_level:  # it is awake only while there are no activations
            host["vLLM asleep"] = served if args.sleep_level == 1 else 0
            served = max(served - device["activations"], 0)
        device["vLLM's weights, before its cache"] = served
    return device, {"libraries": _LIBRARIES} | host


def _shard_by_zero(run: RunConfig, weights: Parts, trained: int, size: int, ranks: int) -> tuple[Parts, Parts]:
    """Return a rank's weights and training state on the device and the host. DDP counts as stage 0, and FSDP as 3."""
    args = run.args
    zero = (args.deepspeed if isinstance(args.deepspeed, dict) else {}).get("zero_optimization", {})
    stage = 3 if args.fsdp else zero.get("stage", 0)
    each = size if args.tuner_type == "full" or zero else 4  # peft keeps an adapter in fp32
    # AdamW's two moments have the weights' dtype. DeepSpeed's are fp32, beside an fp32 copy.
    state = {"gradients": trained * each / (ranks if stage > 1 else 1)}
    state["optimizer"] = trained * (12 if zero else 2 * each) / (ranks if stage else 1)
    weights = {name: amount / (ranks if stage == 3 else 1) for name, amount in weights.items()}
    device: Parts = {}
    host: Parts = {}
    for key, parts in (("offload_param", weights), ("offload_optimizer", state)):
        (host if (zero.get(key) or {}).get("device") == "cpu" else device).update(parts)
    if stage == 3:
        device["gathered layers"] = 2 * size * max(one.numel() for one in run.spec.core(run.meta_model).parameters())
    return device, host


def _shard_by_megatron(run: RunConfig, weights: Parts, trained: int, _size: int, ranks: int) -> tuple[Parts, Parts]:
    """Return the same under Megatron, whose gradients are fp32 and whose optimizer spreads three fp32 copies."""
    args, core = run.args, run.spec.core(run.meta_model)
    experts = sum(weight.numel() for name, weight in core.named_parameters() if ".experts." in name) / _count(core)
    per_expert = args.expert_model_parallel_size * (args.expert_tensor_parallel_size or 1)
    mine = (experts / per_expert + (1 - experts) / args.tensor_model_parallel_size) / args.pipeline_model_parallel_size
    device = {name: amount * mine for name, amount in weights.items()} | {"gradients": 4 * trained * mine}
    optimizer = {"optimizer": 12 * trained / ranks}
    return (device, optimizer) if args.optimizer_cpu_offload else (device | optimizer, {})


def _activations(run: RunConfig, prompt: int) -> float:
    """Return how many values a rank keeps for the backward pass of a micro-batch."""
    args, text = run.args, config_parts(run.model_config)["text"]
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    experts = text.get("num_experts_per_tok", 0) * (text.get("moe_intermediate_size", 0) + width)
    layer = 12 * width + 4 * (experts or text["intermediate_size"])  # for each token
    rows = args.micro_batch_size if is_megatron(args) else args.per_device_train_batch_size
    shares = run.settings.shared_prefix and not (is_megatron(args) or run.is_opaque)
    tokens = prompt * (math.ceil(rows / args.num_generations) if shares else rows) + rows * args.max_completion_length
    recomputes = args.recompute_granularity == "full" if is_megatron(args) else args.gradient_checkpointing
    kept = layers * width + 2 * layer if recomputes else (layers + 1) * layer
    logits = 0 if shares else 2 * text["vocab_size"]  # chunked log-probs never hold them
    return tokens * (kept + logits) / (args.tensor_model_parallel_size if is_megatron(args) else 1)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
