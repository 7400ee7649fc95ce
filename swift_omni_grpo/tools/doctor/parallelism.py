"""Checks that tensor, expert and pipeline parallelism can split the model."""

from collections.abc import Mapping
from typing import Any

from swift_omni_grpo.models.spec import config_parts
from swift_omni_grpo.tools.doctor.findings import Findings, error
from swift_omni_grpo.tools.doctor.run_config import TrainerArguments
from swift_omni_grpo.utils.wording import plural


def check_heads(config: Mapping[str, Any], key: str, size: int, towers: tuple[str, ...] = ()) -> Findings:
    """Check that the heads of the language model and of `towers` split over `size` devices, as `key` asks."""
    parts = config_parts(config)
    heads = {
        "attention heads": parts["text"].get("num_attention_heads"),
        "linear-attention heads": parts["text"].get("linear_num_key_heads"),
        "vision heads": "vision" in towers and parts["vision"].get("num_heads"),
        "audio heads": "audio" in towers and parts["audio"].get("encoder_attention_heads"),
    }
    shared = parts["text"].get("num_key_value_heads") or 1

    def indivisible(devices: int) -> list[str]:
        found = [f"{number} {name}" for name, number in heads.items() if number and number % devices]
        # With more devices than key-value heads, each head is copied.
        return found + [f"{shared} key-value heads"] * bool(shared % devices and devices % shared)

    if found := indivisible(size):
        fitting = ", ".join(str(devices) for devices in range(1, 2 * size + 1) if not indivisible(devices))
        yield error(
            "tensor-parallel",
            f"{key} {size} cannot split the model's {' or its '.join(found)}.",
            f"Use one of {fitting}, and data parallelism for the other GPUs.",
        )


def check_model_split(args: TrainerArguments, config: Mapping[str, Any]) -> Findings:
    """Check that Megatron can split the model's heads, experts and layers as `args` ask."""
    parts = config_parts(config)
    yield from check_heads(config, "tensor_model_parallel_size", args.tensor_model_parallel_size)
    yield from _check_experts(args, parts["text"])
    yield from _check_stages(args, parts["text"], len(parts["vision"].get("deepstack_visual_indexes") or ()))


def _check_experts(args: TrainerArguments, text: Mapping[str, Any]) -> Findings:
    if not (experts := text.get("num_experts") or text.get("num_local_experts")):
        return
    if experts % args.expert_model_parallel_size:
        problem = f"expert_model_parallel_size {args.expert_model_parallel_size} cannot split {experts} experts."
        yield error("tensor-parallel", problem, "Use a divisor of that number.")
    if (width := text.get("moe_intermediate_size") or 0) % args.expert_tensor_parallel_size:
        problem = f"expert_tensor_parallel_size {args.expert_tensor_parallel_size} cannot split experts {width} wide."
        yield error("tensor-parallel", problem, "Use a divisor of that number.")
    if args.expert_tensor_parallel_size > 1 and args.tuner_type != "full":
        problem = "LoRA cannot adapt experts that expert_tensor_parallel_size splits."
        yield error("lora", problem, "Set it to 1, and split them with expert_model_parallel_size.")
    if args.tensor_model_parallel_size > 1 and not args.sequence_parallel:
        problem = "Megatron trains experts under tensor_model_parallel_size only with sequence parallelism."
        yield error("tensor-parallel", problem, "Set sequence_parallel: true.")


def _check_stages(args: TrainerArguments, text: Mapping[str, Any], deepstack: int) -> Findings:
    """Check that the pipeline's stages can split the layers.

    The first stage needs at least `deepstack` layers, since it adds one of the vision tower's features to each.
    """
    stages, layers = args.pipeline_model_parallel_size, text.get("num_hidden_layers")
    if stages == 1:
        return
    if args.rlhf_type == "grpo" and (args.virtual_pipeline_model_parallel_size or 1) > 1:
        problem = "ms-swift's GRPO has no virtual pipeline."
        yield error("pipeline", problem, "Remove virtual_pipeline_model_parallel_size.")
    if args.rlhf_type == "grpo" and args.kl_in_reward and args.beta:
        problem = "With kl_in_reward, ms-swift needs log-probs on every rank, and only a pipeline's last stage has any."
        yield error("pipeline", problem, "Set kl_in_reward: false, or pipeline_model_parallel_size: 1.")
    counted = args.account_for_embedding_in_pipeline_split + args.account_for_loss_in_pipeline_split
    if args.pipeline_model_parallel_layout or not layers:
        return
    first, last = args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers
    left, others = layers + counted - (first or 0) - (last or 0), stages - bool(first) - bool(last)
    if left < others or (left % others if others else left):
        yield error(
            "pipeline",
            f"pipeline_model_parallel_size {stages} cannot split the model's {layers} layers: "
            f"{left} are left for {plural(others, 'stage')}.",
            "Change it, or decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers.",
        )
    elif (held := first or left // others - args.account_for_embedding_in_pipeline_split) < deepstack:
        yield error(
            "pipeline",
            f"The first stage has {plural(held, 'layer')}, and the vision tower feeds the first {deepstack}.",
            f"Set decoder_first_pipeline_num_layers to {deepstack} or more.",
        )
