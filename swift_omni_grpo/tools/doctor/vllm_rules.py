"""Checks a vLLM engine's settings against what the model and the trainer's LoRA allow."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.findings import Finding, error, note, warning
from swift_omni_grpo.weight_sync.formats import unfit_format

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import TrainerArguments

MERGE = "Set vllm_enable_lora: false; the adapter is then merged into the weights that vLLM gets."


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


def check_heads(config: Mapping[str, Any], key: str, size: int, towers: tuple[str, ...] = ()) -> Iterator[Finding]:
    """Check that the heads of the language model and of `towers` split over `size` devices, as `key` asks."""
    parts = config_parts(config)
    heads = {
        "attention heads": parts["text"].get("num_attention_heads"),
        "linear-attention heads": parts["text"].get("linear_num_key_heads"),
        "vision heads": "vision" in towers and parts["vision"].get("num_heads"),
        "audio heads": "audio" in towers and parts["audio"].get("encoder_attention_heads"),
    }
    shared = parts["text"].get("num_key_value_heads") or 1

    def misfits(devices: int) -> list[str]:
        found = [f"{number} {name}" for name, number in heads.items() if number and number % devices]
        # With more devices than key-value heads, each head is copied.
        return found + [f"{shared} key-value heads"] * bool(shared % devices and devices % shared)

    if found := misfits(size):
        fitting = ", ".join(str(devices) for devices in range(1, 2 * size + 1) if not misfits(devices))
        yield error(
            "tensor-parallel",
            f"{key} {size} cannot split the model's {' or its '.join(found)}.",
            f"Use one of {fitting}, and data parallelism for the other GPUs.",
        )


def check_prefix_cache(config: Mapping[str, Any], engine: Engine, group: int) -> Iterator[Finding]:
    """Report a prefix cache that is off, since only through it do a group's requests share their prompt in vLLM."""
    wanted = engine.options.get("enable_prefix_caching") if engine.prefix_cache is None else engine.prefix_cache
    cost = f"so it prefills each prompt {group} times, once for each completion, and holds {group} copies of it."
    if group > 1 and wanted is False:
        yield warning("prefix-cache", f"vLLM's prefix cache is off, {cost}", "Set vllm_enable_prefix_caching: true.")
    elif group > 1 and wanted is None and "linear_attention" in (config_parts(config)["text"].get("layer_types") or ()):
        yield note(
            "prefix-cache",
            f"vLLM leaves its prefix cache off for a model with recurrent layers, {cost}",
            "vllm_enable_prefix_caching: true turns it on. vLLM calls that experimental for such models.",
        )


def check_takes_weights(args: "TrainerArguments", engine: Engine) -> Iterator[Finding]:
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


def check_adapter(args: "TrainerArguments", most_rank: int, multimodal: bool) -> Iterator[Finding]:
    """Check that an engine which gets the trainer's LoRA as an unmerged adapter can serve it."""
    if args.lora_rank > most_rank:
        yield error(
            "lora",
            f"lora_rank {args.lora_rank} is above the server's vllm_max_lora_rank {most_rank}.",
            "Raise vllm_max_lora_rank on the server.",
        )
    for key, plain in (("use_dora", False), ("modules_to_save", []), ("lora_bias", "none")):
        if getattr(args, key, plain) != plain:
            yield error("lora", f"vLLM cannot serve an adapter with {key}.", MERGE)
    if multimodal and not (args.freeze_vit and args.freeze_aligner):
        yield warning(
            "lora",
            "LoRA trains the towers (freeze_vit or freeze_aligner is false), and vLLM applies an adapter to the "
            "language model alone, so rollouts would not come from the policy.",
            MERGE,
        )
