"""Runs Megatron's old-policy, reference, teacher and training passes with the optimizations of `compute/`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from mcore_bridge import unwrap_model
from megatron.core import mpu, tensor_parallel
from swift.megatron.trainers import grpo_trainer
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
from swift.megatron.utils import forward_step_helper, get_padding_to

from swift_omni_grpo.backends import teacher
from swift_omni_grpo.backends.megatron.runner import Forward, StageRunner, supported
from swift_omni_grpo.backends.planning import PlannedBatch, Planner, zero_variance_rows
from swift_omni_grpo.backends.runner import Scores, reusing_features
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.optimizations import Optimizations, for_megatron, has_router_loss
from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.sharing import Sharing, sharers
from swift_omni_grpo.compute.towers import has_dropout, share_features
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.families.omni_template import one_interleaving
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily


class Passes:
    """Plans a rollout's micro-batches, and computes their log-probs."""

    def __init__(self, trainer: MegatronGRPOTrainer) -> None:
        self._trainer, self._backend, args, template = trainer, trainer.backend, trainer.args, trainer.template
        policy, teachers = trainer.unwrapped_models[0], trainer.teacher_models or ()
        self.teacher_template = template
        if teachers:
            self.teacher_template = teacher.template_for(template, args.teacher_model_dir, args.teacher_model_type)
        templates = dict.fromkeys((policy, *trainer.ref_models), template) | dict.fromkeys(
            teachers, self.teacher_template
        )
        dropout = any(self._backend.gather([has_dropout(policy) or policy.config.attention_dropout > 0]))
        allowed = for_megatron(
            args, template.model_meta.is_multimodal, spec_of(template), self._backend.settings, dropout
        )
        for model, own in templates.items():
            allowed = supported(model, allowed)
            if own is not template and not spec_of(own).packs_media:
                allowed = allowed.without(("towers", "prefix"), "a teacher outside the Qwen families")
        # A stage sees only its own layers.
        self.allowed = Optimizations(dict(self._backend.gather(list(allowed.causes.items()))))
        if "towers" in self.allowed:
            one_interleaving()
        self._runners = {model: StageRunner(model, own, args, self.allowed) for model, own in templates.items()}
        for reference in () if args.use_megatron_fsdp else trainer.ref_models:
            share_features(self._runners[reference].towers, self._runners[policy].towers)
        in_pipeline = args.pipeline_model_parallel_size > 1
        self._sharing = Sharing("pipeline" if in_pipeline else "once")
        # A pipeline computes a prompt twice in training, which dropout would make two different prompts.
        self._shares_in_training = not (in_pipeline and dropout)
        self._upcoming: list[tuple[PlannedBatch, bool]] = []  # this step's, and whether each shares with the next
        self._tokens = self._stock_tokens = self._zero_variance = 0

    # Planning a rollout

    def mark_zero_variance(self, samples: list[OmniSample]) -> None:
        """Mark this rank's samples that need no pass. All ranks must call it."""
        backend = self._backend
        if "zero_variance" in self.allowed and backend.training and self._trainer.reward_func_names:
            rewards, distils = zip(*backend.gather([(s.rewards, s.build_teacher_view()) for s in samples]), strict=True)
            skipped = zero_variance_rows(torch.tensor(rewards), backend.group_size, keep_one=True) & (not any(distils))
            for sample, has_zero_variance in zip(samples, skipped.split(len(samples))[backend.rank], strict=True):
                sample.needs_pass = not has_zero_variance
            self._zero_variance += int(skipped.sum()) // self._trainer.args.data_parallel_size

    @contextlib.contextmanager
    def collating(self) -> Iterator[None]:
        """Make ms-swift collate one rollout into `PlannedBatch`es, whose passes without gradients share prompts."""
        backend, trainer = self._backend, self._trainer
        whole = has_router_loss(trainer.args)
        self._planners = {
            own: Planner(own, backend.device, whole=whole) for own in (trainer.template, self.teacher_template)
        }
        with temporarily(grpo_trainer, collate_to_grpo_micro_batch=self._collate):
            yield
        self._sharing.clear()
        del self._planners

    def _collate(
        self, samples: list[OmniSample], template: Any, **options: object
    ) -> tuple[dict[str, Any], PlannedBatch]:
        self._backend.announce(self.allowed)
        return self._planners[template].collate(
            self.allowed, self._backend.group_size, None, samples, template, **options
        )

    def for_teacher(self, batch: PlannedBatch) -> tuple[dict[str, Any], PlannedBatch] | None:
        """Return a micro-batch as a teacher of another family reads it, or None if there is no such teacher."""
        trainer, template = self._trainer, self.teacher_template
        if template is trainer.template:
            return None
        samples = teacher.encoded_for(template, trainer.template, batch.samples)
        return self._collate(samples, template, device=self._backend.device, padding_to=get_padding_to(trainer.args))

    # One pass

    def without_gradients(
        self, model: torch.nn.Module, batch: PlannedBatch, role: str, places: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Return a planned batch's log-probs as (rows, tokens), or None on a pipeline's earlier stage."""
        plan, training = batch.plan and self._sharing.without_gradients(batch.plan, role), model.training
        try:
            with torch.no_grad():
                result = self._run(
                    model.eval(), functools.partial(forward_step_helper, model), batch, plan, False, places
                )
        finally:
            model.train(training)
        self._stock_tokens += batch.stock_tokens
        return batch.spread(result, places)[0] if isinstance(result, Scores) else None

    def expect(self, batches: list[PlannedBatch]) -> None:
        """Take the micro-batches of the step that is about to run. All ranks must call it."""
        plans = [batch.plan for batch in batches]
        joined = [
            bool(sharers(plan, plans[at + 1 :][:1])) and self._shares_in_training for at, plan in enumerate(plans)
        ]
        if self._trainer.unwrapped_models[0].config.num_moe_experts:  # the experts' ranks must keep one order of passes
            joined = list(map(all, zip(*self._backend.gather([joined]), strict=True)))
        self._upcoming = list(zip(batches, joined, strict=True))

    def in_training(self, model: torch.nn.Module, batch: PlannedBatch) -> tuple[Any, torch.Tensor | None]:
        """Return a planned batch's log-probs and entropies, or on a pipeline's earlier stage its hidden states."""
        last = next(at for at, (_, shares_with_next) in enumerate(self._upcoming) if not shares_with_next)
        trainer, group = self._trainer, [one for one, _ in self._upcoming[: last + 1]]  # `batch` is the first
        del self._upcoming[0]

        def run(plan: PassPlan | None, ahead: int) -> tuple[Any, torch.Tensor | None]:
            own = group[ahead]
            places = trainer.parity.places_to_probe(own)
            result = self._run(model, lambda inputs: model(**inputs), own, plan, trainer.compute_entropy, places)
            return own.spread(result, places) if isinstance(result, Scores) else (result, None)

        self._stock_tokens += batch.stock_tokens
        if batch.plan is None:
            return run(None, 0)
        return self._sharing.in_training(batch.plan, [other.plan for other in group[1:]], run)

    def _run(
        self,
        model: torch.nn.Module,
        forward: Forward,
        batch: PlannedBatch,
        plan: PassPlan | None,
        entropy: bool,
        places: torch.Tensor | None,
    ) -> Scores | torch.Tensor | None:
        """Run a plan. Without one, a few tokens keep the pipeline and the experts' ranks in step."""
        trainer, probed = self._trainer, None if places is None or plan is None else batch.ordinals(places)
        self._tokens += plan.tokens if plan else 0
        plan = plan or Planner(trainer.template, self._backend.device).dummy_plan(get_padding_to(trainer.args))
        head = Head(trainer.temperature, trainer.placeholders.ids)
        return self._runners[unwrap_model(model)].score(forward, plan, head, entropy, probed)

    @contextlib.contextmanager
    def in_stocks_layout(
        self, model: torch.nn.Module, batch: PlannedBatch, labels: torch.Tensor, places: torch.Tensor | None = None
    ) -> Iterator[None]:
        """Wrap ms-swift's own pass over a batch that has no plan, reusing the towers' features where allowed.

        `places` holds (row, column) pairs of the completion mask. The logits there are left in `batch.probe`.
        """

        def finish(_module: torch.nn.Module, _inputs: object, logits: torch.Tensor) -> None:
            self._trainer.placeholders.suppress_in_shard(logits, mpu.get_tensor_model_parallel_rank())
            if places is not None:
                # However the rows are packed or padded, the mask and the labels list the tokens in one order.
                rows, columns = (labels.roll(-1, -1) != -100).nonzero()[batch.ordinals(places)].T
                some = logits.detach()[rows, columns]
                batch.probe = places, tensor_parallel.gather_from_tensor_model_parallel_region(some)

        self._stock_tokens, self._tokens = self._stock_tokens + batch.stock_tokens, self._tokens + batch.stock_tokens
        with contextlib.ExitStack() as stack:
            if batch.media is not None:
                stack.enter_context(reusing_features(self._runners[unwrap_model(model)].towers, batch.media))
            if mpu.is_pipeline_last_stage():
                stack.enter_context(model.register_forward_hook(finish))
            yield

    def take_metrics(self, steps: int) -> dict[str, float]:
        """Return rank 0's metrics for the `steps` steps since the last call, and reset the counts.

        All ranks must call it, since the rank that logs may belong to a pipeline stage without towers.
        """
        metrics = {"omni/token_ratio": self._stock_tokens / self._tokens} if self.allowed and self._tokens else {}
        if "zero_variance" in self.allowed:
            metrics["omni/tied_completions"] = self._zero_variance / steps
        if "towers" in self.allowed:
            clips = sum(tower.take_clips_run() for runner in self._runners.values() for tower in runner.towers)
            metrics["omni/tower_clips"] = clips / steps
        self._tokens = self._stock_tokens = self._zero_variance = 0
        return self._backend.gather([metrics])[0]
