"""Runs ms-swift's old-policy, reference and training passes with the optimizations of `compute/`."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from swift.rlhf_trainers import GRPOTrainer, grpo_trainer
from swift.rlhf_trainers.utils import get_even_process_data
from swift.trainers import disable_gradient_checkpointing
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_outputs import CausalLMOutputWithPast

from swift_omni_grpo.backends.transformers import planning, verification
from swift_omni_grpo.backends.transformers.planning import Packer, PlannedBatch, Planner
from swift_omni_grpo.backends.transformers.routed_experts import RoutedExperts, has_routed_experts
from swift_omni_grpo.backends.transformers.zero import same_weights
from swift_omni_grpo.compute.encoders import Encoders
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.compute.plan import PassPlan, Runner
from swift_omni_grpo.compute.routing import Routers
from swift_omni_grpo.compute.sharing import Sharing
from swift_omni_grpo.compute.towers import Towers
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.guards.perturbation import layers_of, rounding_differently
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.families.omni_template import one_interleaving
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.overrides import temporarily

Scores = tuple[torch.Tensor, torch.Tensor | None]  # log-probs and entropies
Role = Literal["policy", "reference", "perturbed"]  # whose log-probs a pass computes


class Passes:
    """Chooses each rollout's optimizations, and computes the log-probs of its micro-batches with them."""

    def __init__(self, trainer: GRPOTrainer, settings: Settings) -> None:
        self._trainer, self._spec = trainer, spec_of(trainer.template)
        self._sharded = is_deepspeed_zero3_enabled() or trainer.is_fsdp_enabled
        self.allowed = verification.from_recipe(trainer, settings)
        self._probed = False
        self._sharing = Sharing(skips_layers=trainer.args.gradient_checkpointing and not self._sharded)
        self._micro_steps = 0  # since the last update
        self._tokens = self._stock_tokens = self._zero_variance = 0
        self._replays = settings.routing_replay
        self._require_replayable(self.allowed)
        if "towers" in self.allowed and self._spec.packs_media:
            one_interleaving()

    @functools.cached_property
    def _routers(self) -> Routers:
        """The hooks on the policy's MoE routers, added at the first rollout for which vLLM reports routed experts."""
        core = self._core(self._trainer.model)
        routers = Routers(self._spec.language_model(core), replays=self._replays)
        self._runners[id(core)] = replace(self._runners[id(core)], routers=routers)
        return routers

    @functools.cached_property
    def _runners(self) -> dict[int, Runner]:
        """The `Runner` of each model, by the id of its core.

        They are made at the first planned pass, once DeepSpeed has wrapped the models and they have been probed.
        """
        trainer, spec = self._trainer, self._spec
        cores = [self._core(model) for model in (trainer.model, trainer.ref_model) if model is not None]
        head = Head(trainer.temperature, trainer.placeholders.ids)
        if not (spec.packs_media or "towers" in self.allowed):
            return {id(core): Runner(core, spec, head) for core in cores}
        policy, *references = towers = list(map(self._towers_of, cores))
        for reference in references if "towers" in self.allowed else ():
            if trainer.args.sync_ref_model:
                for tower in reference:
                    tower.weights = None
            elif not trainer.is_fsdp_enabled:
                reference.borrow_from(policy, same_weights)
        return {id(core): Runner(core, spec, head, own) for core, own in zip(cores, towers, strict=True)}

    def _towers_of(self, core: torch.nn.Module) -> Towers:
        spec, template, device = self._spec, self._trainer.template, self._trainer.args.device
        if spec.packs_media:
            return Towers(*spec.towers(core), sharded=self._sharded)
        dummy = Packer(template, device).pool.media_of(planning.probe_sample(template))
        ids, collate = spec.media_token_ids(template.processor), functools.partial(planning.collated, template, device)
        return Encoders(core, spec, ids, collate, dummy, self._sharded)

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

    @contextlib.contextmanager
    def perturbed(self) -> Iterator[None]:
        """Run perturbed forward passes: without dropout, and with each layer's output moved by about its last bit."""
        with self.without_dropout(), rounding_differently(layers_of(self._spec.language_model(self._trainer.model))):
            yield

    def _core(self, model: torch.nn.Module) -> Any:
        return self._spec.core(self._trainer.accelerator.unwrap_model(model))

    def _dummy_pass(self, model: torch.nn.Module) -> torch.Tensor:
        """Run the model on two tokens, only to keep the ranks in step, and return their logits."""
        inputs = planning.dummy_inputs(self._trainer.template, self._trainer.args.device)
        towers = self._runners[id(self._core(model))].towers
        with towers.reading((), inputs["input_ids"]) if towers else contextlib.nullcontext():
            return model(**inputs, use_cache=False).logits

    def _require_replayable(self, allowed: Optimizations) -> None:
        if self._replays and "logits" not in allowed:
            raise ConfigError(f"OMNI_GRPO_ROUTING_REPLAY does not work with {allowed.causes['logits']}. Unset it.")

    def _allowed_for(self, samples: list[OmniSample]) -> Optimizations:
        """Return this rollout's optimizations, and log them whenever they are new. All ranks must call it."""
        trainer = self._trainer
        if self.allowed and not self._probed:
            self.allowed, self._probed = verification.probed(self.allowed, trainer, self._towers_of), True
        allowed = verification.for_rollout(self.allowed, trainer, samples)
        # Chunked log-probs save what Liger's fused loss does, and take packed rows. Liger's other kernels stay.
        trainer.use_liger_loss = trainer.args.use_liger_kernel and "logits" not in allowed
        if trainer.use_liger_loss:
            allowed = allowed.without(("towers", "old_pass"), "Liger's loss")
        self._require_replayable(allowed)
        trainer.backend.announce(allowed)
        return allowed

    @contextlib.contextmanager
    def collating(self, samples: list[OmniSample]) -> Iterator[Optimizations]:
        """Make ms-swift collate a scored rollout into `PlannedBatch`es, and yield its optimizations.

        All ranks must enter it.
        """
        trainer, allowed, backend = self._trainer, self._allowed_for(samples), self._trainer.backend
        if "zero_variance" in allowed and backend.training and trainer.reward_func_names:
            rewards = torch.tensor(backend.gather([sample.reward_scores for sample in samples]))
            flags = get_even_process_data(trainer, planning.zero_variance_rows(rewards, backend.group_size).tolist())
            for sample, has_zero_variance in zip(samples, flags, strict=True):
                sample.needs_pass = not has_zero_variance
            self._zero_variance += sum(flags)
        group_size = backend.group_size if backend.training else 1  # an evaluation makes one micro-batch of a rollout
        routed_experts = self._routed_experts_for(samples)
        planner = Planner(Packer(trainer.template, backend.device), allowed, group_size, routed_experts)
        with temporarily(grpo_trainer, collate_to_grpo_micro_batch=planner.collate):
            yield allowed
        if self._replays and routed_experts and routed_experts.tokens:
            backend.log({"omni/routing_differs": routed_experts.differing / routed_experts.tokens})

    def _routed_experts_for(self, samples: list[OmniSample]) -> RoutedExperts | None:
        reported = has_routed_experts(samples)
        if self._replays and self._routers and not reported and not all(sample.unanswered for sample in samples):
            raise ConfigError(
                "OMNI_GRPO_ROUTING_REPLAY is on, but vLLM reports no experts. It needs --use_vllm true, and the same "
                "setting on the server."
            )
        return RoutedExperts(self._routers.layers) if reported else None

    def end_micro_step(self) -> None:
        self._micro_steps = 0 if self._trainer.accelerator.sync_gradients else self._micro_steps + 1

    def score(
        self, model: torch.nn.Module, batch: PlannedBatch, role: Role, entropy: bool, places: torch.Tensor | None
    ) -> Scores:
        """Return a planned batch's log-probs and entropies, each of shape (completions, tokens).

        `places` holds (row, column) pairs of the completion mask. The logits there are left in `batch.probe`.
        """
        runner, plan, mask = self._runners[id(self._core(model))], batch.plan, batch.computed_mask
        training = torch.is_grad_enabled()
        later = self._later_plans(batch) if training else []
        self._stock_tokens += batch.stock_tokens
        if training and "prefix" in self.allowed and self._sharded:
            self._join_first_passes(self._sharing.fills_cache(plan, later))
        # A zero-variance row's ratio is then 1, and nothing overflows before its advantage of 0 multiplies it.
        logps = torch.zeros_like(mask, dtype=torch.float32)
        logps = logps if batch.old_per_token_logps is None else batch.old_per_token_logps
        if plan is None:
            trainer = self._trainer
            alone = trainer.args.world_size == 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
            if training and alone and not trainer.accelerator.sync_gradients:  # the step's last gives each weight a 0
                logps = logps + logps.new_zeros((), requires_grad=True)
            elif training or self._sharded:  # DDP and ZeRO still need every rank's pass
                logps = logps + self._dummy_pass(model).flatten()[0].float() * 0
            return logps, None
        plan = replace(plan, routed_experts=None) if role == "reference" else plan  # it follows its own routers
        with self._shared(runner, plan, later) as plan:
            scores = runner.score(model, plan, entropy, None if places is None else batch.ordinals(places))
        self._tokens += plan.tokens
        if places is not None and scores.probe is not None:
            batch.probe = places, scores.probe
        entropies = None if scores.entropies is None else torch.zeros_like(logps).masked_scatter(mask, scores.entropies)
        return logps.masked_scatter(mask, scores.logps), entropies

    def _shared(
        self, runner: Runner, plan: PassPlan, later: list[PassPlan | None]
    ) -> contextlib.AbstractContextManager[PassPlan]:
        """Return a context that yields `plan`, set up to share a prefix KV cache with the other micro-batches."""
        if not torch.is_grad_enabled():
            return contextlib.nullcontext(self._sharing.without_gradients(plan))

        def first_pass(first: PassPlan) -> None:
            runner.score(self._trainer.model, first)  # past DDP, whose forward may be a collective
            self._tokens += first.tokens

        return self._sharing.in_training(plan, later, first_pass)

    def _later_plans(self, batch: PlannedBatch) -> list[PassPlan | None]:
        """Return the plans of the micro-batches that follow `batch` before the next optimizer step."""
        trainer = self._trainer
        batches = [inputs["grpo_batch"] for inputs in trainer._buffered_inputs]
        start = next(index for index, other in enumerate(batches) if other is batch) + 1
        left = trainer.current_gradient_accumulation_steps - self._micro_steps - 1
        return [other.plan for other in batches[start : start + left]]

    def _join_first_passes(self, fills_cache: bool) -> None:
        """Run a two-token pass if another rank is about to fill its prefix KV cache and this one is not.

        With sharded weights, each forward pass needs one on every other rank.
        """
        if any(gather_object([fills_cache])) and not fills_cache:
            with torch.no_grad():
                self._dummy_pass(self._trainer.model)

    @contextlib.contextmanager
    def in_stocks_layout(
        self, model: torch.nn.Module, inputs: dict[str, Any], batch: PlannedBatch, places: torch.Tensor | None
    ) -> Iterator[None]:
        """Wrap ms-swift's own pass over a batch that has no plan, reusing the towers' features where allowed.

        `places` holds (row, column) pairs of the completion mask. The logits there are left in `batch.probe`.
        """
        self._stock_tokens, self._tokens = self._stock_tokens + batch.stock_tokens, self._tokens + batch.stock_tokens
        with contextlib.ExitStack() as stack:
            if batch.media is not None and (towers := self._runners[id(self._core(model))].towers):
                stack.enter_context(towers.reading(batch.media, inputs["input_ids"]))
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
            towers = [runner.towers for runner in self._runners.values() if runner.towers]
            metrics["omni/tower_clips"] = sum(one.take_clips_run() for one in towers) / steps
        routers = vars(self).get("_routers")  # reading a metric must not hook them in, or make the runners
        if routers and (share := routers.take_share()) is not None:
            metrics["omni/routing_replayed" if self._replays else "omni/routing_differs"] = share
        self._tokens = self._stock_tokens = self._zero_variance = 0
        return metrics
