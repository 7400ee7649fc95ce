"""Runs ms-swift's scoring with every reward guarded, and settles what went wrong on all ranks together."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from accelerate.utils import gather_object
from swift.utils import get_logger

from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.guards.learning import AnswerWatch
from swift_omni_grpo.guards.missing import fill_within_groups
from swift_omni_grpo.guards.rows import some_of
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.rewards import check_setup, probe_answers
from swift_omni_grpo.rewards.answers import NO_ANSWER
from swift_omni_grpo.rewards.guard import Failure, GuardedBatch, required_columns
from swift_omni_grpo.rewards.registry import require_columns
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.rows import describe

logger = get_logger()


class Scoring:
    def __init__(self, trainer: Any, settings: Settings, events: EventLog) -> None:
        self._trainer, self._settings, self._events = trainer, settings, events
        self._in_a_row: Counter[int] = Counter()
        self._ever_finite: set[int] = set()
        self._answers = AnswerWatch()
        for reward in trainer.reward_funcs:
            if registered := getattr(reward, "omni_reward", None):
                check_setup(registered.name)
        if settings.reward_guard:
            self._check_columns()

    def score(self, samples: list[OmniSample], stock: Callable[[list[OmniSample]], torch.Tensor]) -> torch.Tensor:
        """All ranks' scores, completions by rewards."""
        trainer, guarded = self._trainer, self._settings.reward_guard
        rewards = trainer.reward_funcs
        batch = GuardedBatch(rewards, self._settings.reward_timeout if guarded else None, trainer.watchdog.tick)
        unread: dict[int, list[str]] = {}

        def call(index: int, completions: list[str], /, **columns: Any) -> list[float | None]:
            given = batch.score(index, completions, **columns)
            unread[index] = [text[-200:] for text, score in zip(completions, given, strict=False) if score is NO_ANSWER]
            return given

        # A reward model may be sharded: interrupted on one rank, it would leave the others in a collective.
        calls = [r if isinstance(r, torch.nn.Module) else functools.partial(call, i) for i, r in enumerate(rewards)]
        with mock.patch.object(trainer, "reward_funcs", calls):
            scores = stock(samples)
        self._count_unread(unread, len(scores))
        if not guarded:
            return scores
        failures = batch.failures + self._never_finite(scores, len(samples))
        self._settle([(failure, _rows(samples, failure.rows)) for failure in failures])
        return self._without_gaps(scores, samples)

    def _count_unread(self, local: dict[int, list[str]], total: int) -> None:
        trainer, ranks = self._trainer, gather_object([local])
        for index in local:
            name, texts = trainer.reward_func_names[index], [text for rank in ranks for text in rank[index]]
            if not (texts or self._answers.knows(name) or probe_answers(name, {}) or name == "omni_judge"):
                continue  # it may read no answer at all
            share = len(texts) / max(total, 1)
            trainer.record_metrics({f"omni/no_answer/{name}": share})
            message = self._answers.unread(name, share, texts) if trainer.model.training else None
            if message and self._settings.signal_warnings:
                logger.warning(message)
                self._events.record("warning", step=trainer.state.global_step, kind="no_answer", message=message)

    def _never_finite(self, scores: torch.Tensor, rows: int) -> list[Failure]:
        """NaN may mark another task's rows: it passes from a reward that has worked, while some reward scores."""
        finite, broken = scores.isfinite().any(0).tolist(), scores.isinf().any(0).tolist()
        self._ever_finite |= {index for index, gave in enumerate(finite) if gave}
        return [
            Failure(index, "non_finite", "gave NaN or infinity, and no finite score.", "", tuple(range(rows)))
            for index in range(len(finite))
            if broken[index] and not (index in self._ever_finite and any(finite))
        ]

    def _check_columns(self) -> None:
        trainer = self._trainer
        supplied = {*OmniSample(messages=[]).to_reward_row(), "trainer_state"}
        if trainer.multi_turn_scheduler or trainer.enable_server_multi_turn or trainer.use_gym_env:
            supplied |= {"trajectory_inputs", "images", "videos", "audios"}
        for rows, dataset in (("training rows", trainer.train_dataset), ("evaluation rows", trainer.eval_dataset)):
            if not isinstance(columns := getattr(dataset, "column_names", None), list):  # a stream has none
                continue
            for name, reward in zip(trainer.reward_func_names, trainer.reward_funcs, strict=False):  # gym's is a name
                if not isinstance(reward, torch.nn.Module):
                    require_columns(name, [c for c in required_columns(reward) if c not in supplied], rows, columns)

    def _settle(self, local: list[tuple[Failure, list[str]]]) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        failed: dict[int, tuple[Failure, list[str]]] = {}
        for failure, rows in gather_object(local):
            failed.setdefault(failure.reward, (failure, rows))
        self._in_a_row = Counter({index: self._in_a_row[index] + 1 for index in failed})
        trainer.record_metrics({"omni/reward_failures": len(failed)})
        for index, (failure, rows) in failed.items():
            name, count = trainer.reward_func_names[index], self._in_a_row[index]
            where = f"In step {step + 1}, on {some_of(rows, 'or')}, the reward {name}"
            if failure.kind != "non_finite":  # those are recorded with their count
                self._record(name, failure.kind, failure.cause, rows, traceback=failure.traceback)
            if failure.kind == "misconfigured":
                raise ConfigError(f"{where} could not be used. {failure.cause}")
            if count > self._settings.max_reward_failures:
                checkpoint = trainer.save_resumable_checkpoint() if trainer.model.training else None
                self._events.record("gave_up", step=step, cause=f"{name} {failure.cause}", checkpoint=checkpoint)
                raise RewardError(
                    f"{where} {failure.cause}\n{failure.traceback}It has failed on {count} batches in a row "
                    "(OMNI_GRPO_MAX_REWARD_FAILURES). Mend it, or have it return None where it has no score."
                    + (f" Resume with --resume_from_checkpoint {checkpoint}" if checkpoint else "")
                )
            logger.warning(
                f"{where} {failure.cause}\n{failure.traceback}The scores that it did not give count as missing."
            )

    def _without_gaps(self, scores: torch.Tensor, samples: list[OmniSample]) -> torch.Tensor:
        """Every rank holds the same scores, so all take the same branches."""
        trainer, broken = self._trainer, scores.isinf().cpu()
        if broken.any():
            rows = gather_object([describe(sample.as_row()) for sample in samples])
            for name, column in zip(trainer.reward_func_names, broken.T, strict=True):
                if blamed := [row for row, bad in zip(rows, column, strict=True) if bad]:
                    cause, distinct = f"gave a value that is not finite to {len(blamed)}", list(dict.fromkeys(blamed))
                    cause += f" of {len(rows)} completions"
                    logger.warning(f"The reward {name} {cause}, of {some_of(distinct, 'and')}. They count as missing.")
                    self._record(name, "non_finite", cause, distinct)
            scores = scores.masked_fill(scores.isinf(), torch.nan)
        missing = scores.isnan().cpu()
        unscored = int(missing.all(1).sum()) if missing.numel() else 0
        trainer.record_metrics({"omni/non_finite_rewards": int(broken.sum()), "omni/unscored_completions": unscored})
        if not missing.any() or trainer.scale_rewards == "gdpo":  # which leaves missing scores out by itself
            return scores
        if not trainer.dynamic_num_samples:
            size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
            return fill_within_groups(scores, [index // size for index in range(len(scores))])
        requests, prompts = zip(*gather_object([(s.request_id, s.prompt_id) for s in samples]), strict=True)
        return fill_within_groups(fill_within_groups(scores, requests), prompts)  # a request's turns must agree

    def _record(self, name: str, kind: str, cause: str, rows: list[str], **more: str) -> None:
        step = self._trainer.state.global_step
        self._events.record("reward_failure", step=step, reward=name, kind=kind, cause=cause, rows=rows, **more)


def _rows(samples: list[OmniSample], positions: tuple[int, ...]) -> list[str]:
    return list(dict.fromkeys(describe(samples[position].as_row()) for position in positions))
