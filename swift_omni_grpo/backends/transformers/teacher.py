"""Gives a teacher model micro-batches of its own, wherever it cannot run the student's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.backends.planning import PlannedBatch, Planner
from swift_omni_grpo.backends.teacher import encoded_for, template_for
from swift_omni_grpo.backends.transformers import probes
from swift_omni_grpo.compute.attention import other_attention
from swift_omni_grpo.compute.optimizations import ALL, NEED_THE_HEAD, Optimizations
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import logger


class Teacher:
    """A teacher with weights of its own. One of the student's class takes the student's micro-batches as they are."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer, self._model = trainer, trainer.accelerator.unwrap_model(trainer.teacher_model)
        model_type, self.template = self._model.model_meta.model_type, trainer.template
        self._is_alike = model_type == self.template.model_meta.model_type
        if not self._is_alike:
            self.template = template_for(self.template, self._model.model_dir, model_type)
        if self.template is not trainer.template:
            self.template.model = self._model  # for its positions
        self._collate: Callable[..., Any] | None = None

    @functools.cached_property
    def allowed(self) -> Optimizations:
        """The optimizations that the teacher's layers allow. Its first use may run a probe, on all ranks."""
        trainer, model, spec, allowed = self._trainer, self._model, spec_of(self._model), Optimizations()
        if model.model_meta.is_multimodal and not (self._is_alike or spec.packs_media):
            allowed = allowed.without(ALL, "a family that is neither the student's nor a Qwen")
        elif attention := other_attention(model, spec):
            allowed = allowed.without(("prefix",), attention)
        if not (self._is_alike or model.model_meta.is_multimodal):
            with trainer.load_teacher_model_context():
                if probes.changes_its_logits(model, spec, {"input_ids": probes.some_tokens(trainer.args.device)}):
                    allowed = allowed.without(NEED_THE_HEAD, "a model that alters its head's logits")
                elif "prefix" in allowed and not probes.packs_alike(model, spec, trainer.args.device):
                    allowed = allowed.without(("prefix",), "a model that gives packed rows other log-probs")
        for cause in dict.fromkeys(allowed.causes.values()):
            logger.info(f"The teacher's own passes are not fully optimized, because of {cause}.")
        return allowed if model.model_meta.is_multimodal else allowed.without(("towers",), "no towers")

    @contextlib.contextmanager
    def collating(self, students: Optimizations, group_size: int) -> Iterator[None]:
        """Wrap the collating of one rollout, for which the student has the optimizations `students`."""
        trainer, allowed = self._trainer, Optimizations({**self.allowed.causes, **students.causes})
        if self.template is not trainer.template or allowed != students:
            planner = Planner(self.template, trainer.args.device)
            self._collate = functools.partial(planner.collate, allowed, group_size, None)
        yield
        self._collate = None

    @contextlib.contextmanager
    def reading(self, batch: PlannedBatch) -> Iterator[dict[str, Any]]:
        """Wrap the teacher's pass over `batch`, and yield the arguments that give ms-swift the teacher's own inputs."""
        student, device = self._trainer.template, self._trainer.args.device
        if self._collate is None:
            yield {}
            return
        with self._trainer._template_context(self.template):
            samples = encoded_for(self.template, student, batch.samples)
            inputs, own = self._collate(samples, self.template, device=device, use_logits_to_keep=True)
        inputs.pop("labels")
        # ms-swift has hooked the student's template into the teacher.
        with temporarily(student, _post_encode=self.template._post_encode):
            yield {"teacher_model_inputs": inputs, "teacher_grpo_batch": own}
