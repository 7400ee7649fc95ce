"""What a vLLM engine is asked for, against what the model and the trainer's LoRA allow."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.findings import Finding, error, warning

MERGE = "Set vllm_enable_lora: false; the adapter is then merged into the weights that vLLM gets."


@dataclass(frozen=True)
class Engine:
    """Colocated, described by the recipe, or reported by a running server."""

    tensor_parallel: int
    max_model_len: int | None
    media_limits: dict[str, Any]
    options: dict[str, Any]  # vllm_engine_kwargs
    lora_rank: int | None  # the most that it serves; None without vllm_enable_lora


def check_heads(config: Mapping[str, Any], key: str, size: int, towers: tuple[str, ...] = ()) -> Iterator[Finding]:
    """`key` splits the language model and `towers` over `size` devices."""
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


def check_adapter(args: Any, most_rank: int, multimodal: bool) -> Iterator[Finding]:
    """The trainer's LoRA, for an engine that gets it as an adapter."""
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
