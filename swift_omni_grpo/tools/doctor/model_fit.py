"""Checks what a recipe asks for against what its model can do."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor.findings import Finding, error, warning
from swift_omni_grpo.tools.doctor.vllm_support import spec_by_name
from swift_omni_grpo.utils.upstream import is_megatron
from swift_omni_grpo.utils.versions import installed

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import TrainerArguments

_OTHER_FORM = re.compile(r"0\.(29|30|31)\.")


def check_routing_replay(args: "TrainerArguments") -> Iterator[Finding]:
    settings = Settings.load()
    if not settings.routing_replay or args.rlhf_type != "grpo":
        return
    if is_megatron(args):
        text = "OMNI_GRPO_ROUTING_REPLAY is for `swift rlhf`."
        yield error("routing-replay", text, "Unset it. Under Megatron, ms-swift has router_replay_mode: R3.")
        return
    has_spec = spec_by_name(args).reads_media or not getattr(args.model_meta, "is_multimodal", False)
    obstacles = {
        "a model without experts": args.model_info and not args.model_info.is_moe_model,
        "a multimodal model outside transformers' common interface": not has_spec,
        "vLLM 0.29 to 0.31, which report experts in another form": _OTHER_FORM.match(installed("vllm") or ""),
        "use_vllm: false": not args.use_vllm,
        "sequence parallelism": args.sequence_parallel_size > 1,
        "a teacher": args.teacher_model or args.teacher_model_server,
        "torch_compile": args.torch_compile,
        "OMNI_GRPO_COMPLETION_LOGITS=false": not settings.completion_logits,
    }
    for cause in filter(obstacles.get, obstacles):
        yield error("routing-replay", f"OMNI_GRPO_ROUTING_REPLAY does not work with {cause}.", "Unset it.")


def check_thinking(args: "TrainerArguments") -> Iterator[Finding]:
    """Warn if the recipe asks for <think> from a checkpoint that was trained without thinking."""
    spec = spec_by_name(args)
    pays = "omni_format" in args.reward_funcs and "think" in Settings.load().format_tags
    if (
        spec.without_thinking
        and spec.without_thinking in (args.model or "")
        and (pays or "<think>" in (args.system or ""))
    ):
        yield warning(
            "thinking",
            f"{args.model} is {spec.title}'s checkpoint without thinking, and the recipe asks it for <think>.",
            "Ask for <answer> alone, with OMNI_GRPO_FORMAT_TAGS: answer; or train the Thinking checkpoint.",
        )
