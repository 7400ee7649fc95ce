"""Runs the old-policy, reference and training passes with the optimizations of `compute/`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from swift.rlhf_trainers import GRPOTrainer, grpo_trainer
from swift.rlhf_trainers.utils import get_even_process_data, get_gather_if_zero3_context
from swift.trainers import disable_gradient_checkpointing
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_outputs import CausalLMOutputWithPast

from swift_omni_grpo.backends import planning
from swift_omni_grpo.backends.planning import PlannedBatch, Planner
from swift_omni_grpo.backends.routed_experts import RoutedExperts
from swift_omni_grpo.backends.runner import Runner, reusing_features
from swift_omni_grpo.backends.transformers import verification
from swift_omni_grpo.backends.transformers.teacher import Teacher
from swift_omni_grpo.compute.encoders import Encoder, RowPool
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.routing import Routers
from swift_omni_grpo.compute.sharing import Sharing
from swift_omni_grpo.compute.towers import Tower, Towers, share_features
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.families.omni_template import one_interleaving
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily

Scores = tuple[torch.Tensor, torch.Tensor | None]  # log-probs and entropies
Role = Literal["policy", "reference", "perturbed", "teacher"]  # whose log-probs a pass computes


class Passes:
    """Chooses each rollout's optimizations, and computes the log-probs of its micro-batches with them."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer, self._backend, self._spec = trainer, trainer.backend, spec_of(trainer.template)
        self._sharded = is_deepspeed_zero3_enabled() or trainer.is_fsdp_enabled
        self.allowed, self._probed = verification.from_recipe(trainer, self._backend.settings), False
        self._sharing = Sharing("sharded" if self._sharded else "once")
        self._micro_steps = 0  # since the last update
        self._tokens = self._stock_tokens = self._zero_variance = 0
        self._replays = self._backend.settings.routing_replay
        self._routers: Routers | None = None  # from the first rollout that needs them
        self.teacher = Teacher(trainer) if trainer.teacher_model is not None else None
        self._require_replayable(self.allowed)
        if "towers" in self.allowed and self._spec.packs_media:
            one_interleaving()

    # Planning a rollout

    @contextlib.contextmanager
    def collating(
        self, samples: list[OmniSample], planner: Planner | None = None, *, keep_one: bool = True
    ) -> Iterator[Optimizations]:
        """Make ms-swift collate scored samples into `PlannedBatch`es, and yield their optimizations.

        All ranks must enter it. The parts of one rollout share a `planner`. `zero_variance_rows` explains `keep_one`.
        """
        trainer, allowed, backend = self._trainer, self._allowed_for(samples), self._backend
        if "zero_variance" in allowed and backend.training and trainer.reward_func_names:
            rewards = torch.tensor(backend.gather([sample.rewards for sample in samples]))
            skipped = planning.zero_variance_rows(rewards, backend.group_size, keep_one=keep_one)
            flags = get_even_process_data(trainer, skipped.tolist())
            for sample, has_zero_variance in zip(samples, flags, strict=True):
                sample.needs_pass = not has_zero_variance
            self._zero_variance += sum(flags)
        group_size = backend.group_size if backend.training else 1  # an evaluation makes one micro-batch of a rollout
        experts, planner = self._routed_experts_for(samples), planner or Planner(trainer.template, backend.device)
        collate = functools.partial(planner.collate, allowed, group_size, experts)
        teaching = self.teacher.collating(allowed, group_size) if self.teacher else contextlib.nullcontext()
        with temporarily(grpo_trainer, collate_to_grpo_micro_batch=collate), teaching:
            yield allowed
        self._sharing.clear()  # a teacher's passes have run meanwhile
        if self._replays and experts and experts.tokens:
            backend.log({"omni/routing_differs": experts.differing / experts.tokens})

    def _allowed_for(self, samples: list[OmniSample]) -> Optimizations:
        """Return this rollout's optimizations, and log them whenever they are new. All ranks must call it."""
        trainer = self._trainer
        if not self._probed and not self._spec.packs_media and ("logits" in self.allowed or "towers" in self.allowed):
            with torch.no_grad(), self.without_dropout():
                self.allowed, self._probed = verification.probed(self.allowed, trainer, self._new_towers), True
        allowed = verification.for_rollout(self.allowed, trainer, samples)
        # Chunked log-probs save what Liger's fused loss does, and take packed rows. Liger's other kernels stay.
        trainer.use_liger_loss = trainer.args.use_liger_kernel and "logits" not in allowed
        if trainer.use_liger_loss:
            allowed = allowed.without(("towers", "old_pass"), "Liger's loss")
        self._require_replayable(allowed)
        self._backend.announce(allowed)
        return allowed

    def _require_replayable(self, allowed: Optimizations) -> None:
        if self._replays and "logits" not in allowed:
            raise ConfigError(f"OMNI_GRPO_ROUTING_REPLAY does not work with {allowed.causes['logits']}. Unset it.")

    def _routed_experts_for(self, samples: list[OmniSample]) -> RoutedExperts | None:
        """Return a layout for the experts that vLLM chose for these samples, or None if it reports none."""
        reported = any(turn.experts is not None for sample in samples for turn in sample.vllm_turns)
        if (reported or self._replays) and not self._routers:
            self._routers = Routers(self._spec.language_model(self._trainer.model), replays=self._replays)
        if self._replays and not reported and not all(sample.unanswered for sample in samples):
            raise ConfigError(
                "OMNI_GRPO_ROUTING_REPLAY is on, but vLLM reports no experts. It needs --use_vllm true, and the same "
                "setting on the server."
            )
        return RoutedExperts(self._routers.layers) if reported and self._routers else None

    # The models

    def _core(self, model: torch.nn.Module) -> PreTrainedModel:
        unwrapped = self._trainer.accelerator.unwrap_model(model)
        return spec_of(unwrapped).core(unwrapped)

    @functools.cached_property
    def _towers(self) -> dict[PreTrainedModel, Sequence[Tower]]:
        """The towers of the policy, the reference model and a teacher, by each model's core.

        They are made at their first use, once DeepSpeed has wrapped the models and they have been probed.
        """
        trainer, reused = self._trainer, "towers" in self.allowed
        cores = [self._core(model) for model in (trainer.model, trainer.ref_model) if model is not None]
        towers = {core: self._new_towers(core) if self._spec.packs_media or reused else () for core in cores}
        for reference in cores[1:] if reused else ():
            if trainer.args.sync_ref_model:
                for tower in towers[reference]:
                    tower.weights = None
            elif not trainer.is_fsdp_enabled:
                share_features(towers[reference], towers[cores[0]], get_gather_if_zero3_context(trainer))
        if (teacher := self.teacher) and reused and "towers" in teacher.allowed:
            core = self._core(trainer.teacher_model)
            towers[core] = self._new_towers(core, teacher.template, bool(trainer.is_teacher_ds3))
        return towers

    def _new_towers(self, core: PreTrainedModel, template: Any = None, sharded: bool = False) -> Sequence[Tower]:
        template, sharded = template or self._trainer.template, sharded or self._sharded
        if (spec := spec_of(template)).packs_media:
            return Towers(*spec.towers(core), sharded=sharded)
        pool, planner = RowPool(spec, spec.media_token_ids(template.processor)), Planner(template, self._backend.device)
        dummy = pool.media_of(planner.probe_sample())
        return [Encoder(core, kind, pool, planner.inputs_of, dummy, sharded) for kind in spec.kinds]

    @contextlib.contextmanager
    def without_gradients(self, model: torch.nn.Module) -> Iterator[None]:
        """Wrap one model's passes over a rollout's micro-batches, which may share a prefix KV cache."""
        with torch.no_grad(), disable_gradient_checkpointing(model, self._trainer.args.gradient_checkpointing_kwargs):
            yield
        self._sharing.clear()

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Run the policy's passes without dropout or NEFTune noise."""
        model = self._trainer.model
        modes = {module: module.training for module in model.modules()}
        try:
            model.eval()
            model.training = modes[model]  # by which ms-swift tells training from an evaluation
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    # One pass

    def score(
        self, model: torch.nn.Module, batch: PlannedBatch, role: Role, entropy: bool, places: torch.Tensor | None
    ) -> Scores:
        """Return a planned batch's log-probs and entropies, each of shape (completions, tokens).

        `places` holds (row, column) pairs of the completion mask. The logits there are left in `batch.probe`.
        """
        trainer, plan, training = self._trainer, batch.plan, torch.is_grad_enabled()
        later = self._later_batches(batch) if training else []
        plans = [other.plan for other in later]
        self._stock_tokens += batch.stock_tokens
        if training and "prefix" in self.allowed and self._sharded:
            runs_early = self._sharing.runs_early(plan, plans)
            if any(self._backend.gather([runs_early])) and not runs_early:  # to join another rank's gathers
                with torch.no_grad():
                    self._dummy_pass(trainer.model)
        if plan is None:
            logps, _ = batch.spread(None, None)
            alone = trainer.args.world_size == 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
            if training and alone and not trainer.accelerator.sync_gradients:  # the step's last gives each weight a 0
                logps = logps + logps.new_zeros((), requires_grad=True)
            elif training or self._sharded:  # DDP and ZeRO still need every rank's pass
                logps = logps + self._dummy_pass(model).flatten()[0].float() * 0
            return logps, None
        core, spec = self._core(model), spec_of(trainer.accelerator.unwrap_model(model))
        head = Head(trainer.temperature, trainer.placeholders.ids if spec.media_roles else ())
        routers = self._routers if role in ("policy", "perturbed") else None  # other models follow their own
        runner, is_ddp = (
            Runner(core, spec, head, self._towers.get(core, ()), routers),
            isinstance(model, DistributedDataParallel),
        )

        def run(plan: PassPlan, ahead: int = 0) -> Scores:
            own = later[ahead - 1] if ahead else batch
            probed = trainer.parity.places_to_probe(own) if ahead else places
            wrapped = trainer.model if ahead and (is_ddp or self._sharded) else model  # DDP's forward is a collective
            self._tokens += plan.tokens
            return own.spread(
                runner.score(wrapped, plan, entropy, None if probed is None else own.ordinals(probed)), probed
            )

        def resume(scores: Scores) -> Scores:
            if not is_ddp:
                return scores
            with temporarily(model, _run_ddp_forward=lambda *_, **__: scores):  # DDP must see what it is to reduce
                return model(None)

        if training:
            return self._sharing.in_training(plan, plans, run, resume)
        return run(self._sharing.without_gradients(plan))

    def _later_batches(self, batch: PlannedBatch) -> list[PlannedBatch]:
        """Return the micro-batches that follow `batch` before the next optimizer step."""
        batches = [inputs["grpo_batch"] for inputs in self._trainer._buffered_inputs]
        start = next(index for index, other in enumerate(batches) if other is batch) + 1
        left = self._trainer.current_gradient_accumulation_steps - self._micro_steps - 1
        return batches[start : start + left]

    def end_micro_step(self) -> None:
        """Note that a micro-batch has run backward, so that no prefix KV cache outlasts an update."""
        self._micro_steps = 0 if self._trainer.accelerator.sync_gradients else self._micro_steps + 1

    def _dummy_pass(self, model: torch.nn.Module) -> torch.Tensor:
        """Run the model on two tokens, only to keep the ranks in step, and return their logits."""
        inputs = Planner(self._trainer.template, self._backend.device).dummy_inputs()
        with reusing_features(self._towers[self._core(model)], (), inputs["input_ids"]):
            return model(**inputs, use_cache=False).logits

    @contextlib.contextmanager
    def in_stocks_layout(
        self, model: torch.nn.Module, inputs: dict[str, Any], batch: PlannedBatch, places: torch.Tensor | None
    ) -> Iterator[None]:
        """Wrap ms-swift's own pass over a batch that has no plan, reusing the towers' features where allowed.

        `places` holds (row, column) pairs of the completion mask. The logits there are left in `batch.probe`.
        """
        self._stock_tokens, self._tokens = self._stock_tokens + batch.stock_tokens, self._tokens + batch.stock_tokens
        with contextlib.ExitStack() as stack:
            if batch.media is not None:
                stack.enter_context(reusing_features(self._towers[self._core(model)], batch.media, inputs["input_ids"]))
            if places is not None:
                rows, columns = places.unbind(1)
                if self._trainer.template.padding_free:  # the mask's rows are right-aligned pieces of one packed row
                    rows, columns = rows * 0, columns + batch.seq_lengths.cumsum(0)[rows] - batch.logits_to_keep

                def keep(_module: torch.nn.Module, _inputs: object, output: CausalLMOutputWithPast) -> None:
                    batch.probe = places, output.logits.detach()[rows, columns - batch.logits_to_keep - 1]

                stack.enter_context(model.register_forward_hook(keep))
            yield

    def take_metrics(self, steps: int) -> dict[str, float]:
        """Return this rank's metrics for the `steps` steps since the last call, and reset the counts."""
        metrics = {"omni/token_ratio": self._stock_tokens / self._tokens} if self.allowed and self._tokens else {}
        if "zero_variance" in self.allowed:
            metrics["omni/tied_completions"] = self._zero_variance / steps
        if "towers" in self.allowed:
            clips = sum(tower.take_clips_run() for towers in self._towers.values() for tower in towers)
            metrics["omni/tower_clips"] = clips / steps
        if self._routers and (share := self._routers.take_share()) is not None:
            metrics["omni/routing_replayed" if self._replays else "omni/routing_differs"] = share
        self._tokens = self._stock_tokens = self._zero_variance = 0
        return metrics
