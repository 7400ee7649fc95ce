"""The part of a trainer that `swift rlhf` and Megatron share: its features, rewards, report and saves."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from swift.infer_engine.protocol import RolloutOutput
from swift.rlhf_trainers.base_rollout_mixin import BaseRolloutTrainerMixin

from swift_omni_grpo.backends.base import BaseBackend
from swift_omni_grpo.backends.evaluation import EvaluationScores
from swift_omni_grpo.guards.gradients import GradientGuard
from swift_omni_grpo.guards.learning import SignalWatch, watch_rewards
from swift_omni_grpo.guards.parity import Parity
from swift_omni_grpo.media.gate import MediaGate
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards.scoring import Scoring, Stock
from swift_omni_grpo.rollout.client import GuardedClient
from swift_omni_grpo.rollout.groups import Groups
from swift_omni_grpo.rollout.rollouts import Rollouts
from swift_omni_grpo.rollout.sample_log import SampleLog, tool_turns
from swift_omni_grpo.rollout.turns import keep_turns
from swift_omni_grpo.tool_use.log import log_calls
from swift_omni_grpo.tool_use.scheduler import OmniTools
from swift_omni_grpo.utils.overrides import temporarily


class GuardedMixin(BaseRolloutTrainerMixin):
    """Holds a trainer's features, and fills in each sample's weights version and rewards."""

    sample_cls = OmniSample
    backend: BaseBackend
    media: MediaGate
    vllm_client: Any
    evaluation: EvaluationScores | None = None

    def _guard_client(self) -> None:
        """In server mode, wrap ms-swift's client on the rank that has one, and connect it. All ranks must call it."""
        backend, stock = self.backend, self.vllm_client
        if not (self.args.use_vllm and self.args.vllm_mode == "server"):
            return
        if stock is not None:
            self.vllm_client = GuardedClient(stock, self.template, backend.device, backend.settings, backend.waiting)
        backend.together(lambda: self.vllm_client and self.vllm_client.attach())

    def _set_up_features(self, val_dataset: Dataset | None, batches: int, *, fp32: bool, whole_logits: bool) -> None:
        """Create the features. `fp32` says whether the trainer computes in it, and `Parity` describes the others."""
        backend = self.backend
        self.groups = Groups(backend, self.media)
        colocated = self.engine if self.args.use_vllm and self.vllm_mode == "colocate" else None
        self.rollouts = Rollouts(backend, self.groups, colocated, self.vllm_client)
        self.scoring = Scoring(backend, self.reward_funcs, self.reward_func_names)
        self.scoring.check_columns({"training rows": backend.dataset, "evaluation rows": val_dataset}, self.has_turns)
        in_fp32 = backend.served_in_fp32(self.vllm_client) and fp32
        self.parity = Parity(backend, self.request_config, batches, in_fp32=in_fp32, whole_logits=whole_logits)
        self.signal = SignalWatch(self.max_completion_length)
        self.sample_log = SampleLog(backend, self.reward_func_names)
        self.gradients = GradientGuard(backend)
        if backend.settings.gradient_guard and backend.resumed_from:
            self.gradients.resume(Path(backend.resumed_from))

    @property
    def has_turns(self) -> bool:
        return bool(self.multi_turn_scheduler or self.enable_server_multi_turn or self.use_gym_env)

    @property
    def _runs_tools(self) -> bool:
        return isinstance(self.multi_turn_scheduler, OmniTools)

    def _later_turns(self, stock: Callable[..., list[RolloutOutput]], **options: Any) -> list[RolloutOutput]:
        """Stand in for ms-swift's `run_multi_turn`, which is `stock`, and keep every turn as vLLM saw it."""
        if self._runs_tools:
            return self.multi_turn_scheduler.run_batch(**options, waiting=self.backend.tick)
        return keep_turns(stock, **options)

    def _postprocess_rollout_outputs(self, samples: list[OmniSample], outputs: list[RolloutOutput]) -> list[OmniSample]:
        samples = super()._postprocess_rollout_outputs(samples, outputs)
        for sample in samples:
            if sample.weights_version is None:
                sample.weights_version = self.rollouts.version
        return samples

    def _guarded_scores(self, samples: list[OmniSample], stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return all ranks' rewards, as (completions, reward functions), and store this rank's in its samples.

        `stock` is ms-swift's scoring of `samples`, gathered from all ranks.
        """
        with self.backend.phase("reward"):
            return self._keep_scores(samples, self.scoring.score(samples, self._given_rewards(stock)))

    def _given_rewards(self, stock: Callable[[], torch.Tensor]) -> Stock:
        """Return ms-swift's scoring as a function of the rewards that it calls."""

        def with_rewards(guarded: list[Any]) -> torch.Tensor:
            with temporarily(self, reward_funcs=guarded):
                return stock()

        return with_rewards

    def _keep_scores(self, samples: list[OmniSample], scores: torch.Tensor) -> torch.Tensor:
        """Store this rank's share of all ranks' `scores` in its samples, and return them all. Collective."""
        backend = self.backend
        own = scores.split(backend.gather([len(samples)]))[backend.rank]
        for sample, row in zip(samples, own.tolist(), strict=True):
            sample.rewards = row
        if self.evaluation and not backend.training and backend.whole_groups:
            self.evaluation.add(scores)
        return scores

    def _report_on(self, samples: list[OmniSample], max_steps: int) -> None:
        """Log a rollout's warnings, metrics and sample group, once it has its advantages. All ranks must call it."""
        backend = self.backend
        backend.log(self.media.take_metrics(self.vllm_client.take_counts() if self.vllm_client else Counter()))
        if self.has_turns:
            log_calls(backend, samples)
        if not backend.training:
            return
        first_group = max(backend.group_size - backend.rank * len(samples), 0)  # this rank's share of it
        own = [
            (self._text_of(s), s.rewards, float(s.advantages), tool_turns(self.template, s), bool(s.is_truncated))
            if at < first_group
            else ("", s.rewards, 0.0, [], bool(s.is_truncated))
            for at, s in enumerate(samples)
        ]
        texts, scores, advantages, turns, cut = zip(*backend.gather(own), strict=True)
        backend.warn("cut_off", self.signal.cut_off(cut, scores))
        if self.reward_func_names:  # a teacher alone gives no rewards
            watch_rewards(backend, self.signal, self._metrics["train"], samples)
        if samples:  # a scheduler may leave a rank without any
            self.sample_log.keep(samples[0], zip(texts, scores, advantages, turns, strict=True), max_steps)

    def _text_of(self, sample: OmniSample) -> str:
        """Return a sample's last answer, which a scheduler may have left as token ids."""
        content = sample.messages[-1]["content"]
        content = content["token_ids"] if isinstance(content, dict) else content
        return content if isinstance(content, str) else self.template.safe_decode(content)

    @contextlib.contextmanager
    def _saving(self, *, writes: bool, resumable: bool) -> Iterator[None]:
        """Wrap ms-swift's save on every rank, and add the plugin's files to the checkpoint if this rank `writes`."""
        backend, folder = self.backend, self.backend.checkpoint_folder
        with backend.watchdog.phase("save", folder):
            yield
            if writes:
                backend.finish_checkpoint(folder)
            self.gradients.saved(folder, backend.settings.gradient_guard and writes)
            backend.gather([None])  # so that the other ranks wait under the deadline of a save
        backend.resumable_step = backend.step if resumable else None
