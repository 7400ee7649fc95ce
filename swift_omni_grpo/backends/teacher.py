"""Encodes a rollout for a teacher of another family, whose towers cannot take the student's media tensors."""

import copy
from typing import Any

from swift.model import get_processor
from swift.rlhf_trainers.gkd_helpers import encode_teacher_view
from swift.rlhf_trainers.utils import encode_sample
from swift.template import Template, get_template

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample

# What a recipe says about prompts, and how the trainer lays them out.
_OPTIONS = ("max_pixels", "norm_bbox", "response_prefix", "enable_thinking", "padding_side", "padding_free")


def template_for(student: Template, folder: str, model_type: str | None) -> Template:
    """Return the template for the teacher in `folder`, which is the student's unless they read media differently."""
    if not student.model_meta.is_multimodal:
        return student
    processor = get_processor(folder, model_type=model_type, torch_dtype=student.model_info.torch_dtype)
    is_alike = processor.model_meta.model_type in (student.model_meta.model_type, *spec_of(student).model_types)
    if is_alike or not processor.model_meta.is_multimodal:
        return student
    template = get_template(
        processor, loss_scale=student._loss_scale, **{name: getattr(student, name) for name in _OPTIONS}
    )
    template.max_length, template.use_megatron = None, student.use_megatron
    template.set_mode("train")
    return template


def encoded_for(template: Template, student: Template, samples: list[OmniSample]) -> list[OmniSample]:
    """Return copies of the samples as the teacher's `template` encodes them, with the same sampled tokens."""
    views = list(map(copy.copy, samples))
    for view, sample in zip(views, samples, strict=True):
        encoded = encode_teacher_view(view, template) if view.build_teacher_view() else encode_sample(view, template)
        view.encoded = {name: value for name, value in encoded.items() if name != "_extra_kwargs"}
        view.rollout_logprobs, view.vllm_turns = [], ()
        if _scored(view, template) != _scored(sample, student):
            raise ConfigError(
                f"The teacher, a {template.model_meta.model_type}, reads a completion's tokens as other text than the "
                "student does, so it cannot score them. Choose a teacher with the student's tokenizer."
            )
    return views


def _scored(sample: OmniSample, template: Template) -> Any:
    return template.tokenizer.convert_ids_to_tokens([label for label in sample.encoded["labels"] if label != -100])
