"""Runs ms-swift's scoring with every reward guarded, and handles their failures on all ranks together."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.guards.learning import AnswerWatch
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards import check_setup
from swift_omni_grpo.rewards.answers import NO_ANSWER
from swift_omni_grpo.rewards.background import StartedGroup
from swift_omni_grpo.rewards.guard import (
    BatchReward,
    Failure,
    GuardedBatch,
    Scores,
    required_columns,
    runs_in_background,
)
from swift_omni_grpo.rewards.registry import is_built_in, require_columns
from swift_omni_grpo.utils.checkpoints import how_to_resume
from swift_omni_grpo.utils.rows import describe
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import some_of

Stock = Callable[[list[Any]], torch.Tensor]


@dataclass
class Findings:
    """What the rewards' calls on one batch have found on this rank, besides the scores."""

    unanswered: defaultdict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # texts, by reward
    failures: list[tuple[Failure, list[str]]] = field(default_factory=list)  # each with its rows


class Scoring:
    """Scores a run's batches with guarded rewards, and counts each reward's consecutive failures."""

    def __init__(self, backend: Backend, rewards: list[Any], names: list[str]) -> None:
        """Check the rewards' settings. `names` may have one extra at its end, for a gym environment's own score."""
        self._backend, self._rewards, self._names = backend, rewards, names
        self._in_a_row: Counter[int] = Counter()
        self._ever_finite: set[int] = set()
        self._answers = AnswerWatch()
        for reward in rewards:
            if registered := getattr(reward, "omni_reward", None):
                check_setup(registered.name)

    @property
    def has_background(self) -> bool:
        """Return whether any reward can start before its batch is scored. Without a deadline, none may."""
        return bool(self._timeout) and any(map(runs_in_background, self._rewards))

    @property
    def _timeout(self) -> float | None:
        return self._backend.settings.reward_timeout if self._backend.settings.reward_guard else None

    def start(self, samples: list[OmniSample], trainer_state: object) -> StartedGroup:
        """Start the background rewards on this rank's samples of one group."""
        return StartedGroup(self._rewards, samples, self._timeout, trainer_state)

    def score(self, samples: list[OmniSample], stock: Stock) -> torch.Tensor:
        """Return all ranks' scores, as (completions, rewards). `stock` is ms-swift's scoring, given the rewards."""
        findings = Findings()
        return self.conclude(samples, self.call(samples, stock, findings), findings)

    def call(
        self, samples: list[OmniSample], stock: Stock, findings: Findings, started: Sequence[StartedGroup] = ()
    ) -> torch.Tensor:
        """Return all ranks' scores of a batch or a part of one as the rewards gave them, and add to its `findings`.

        `started` are the groups that make up `samples`, if their background rewards have been started and finished.
        """
        collected = [bool(started) and runs_in_background(reward) for reward in self._rewards]
        pending = [object if is_in else reward for reward, is_in in zip(self._rewards, collected, strict=True)]
        batch = GuardedBatch(pending, self._timeout, self._backend.tick)

        def call(index: int, completions: list[str], /, **columns: object) -> Scores:
            given = [] if collected[index] else batch.score(index, completions, **columns)
            for group in started if collected[index] else ():
                scores, failures = group.outcome(index, first=len(given))
                given += scores
                batch.failures += failures
            scored = zip(completions, given, strict=False)
            findings.unanswered[index] += [text[-200:] for text, score in scored if score is NO_ANSWER]
            return given

        # A reward model may be sharded: interrupted on one rank, it would leave the others in a collective.
        calls = [r if isinstance(r, torch.nn.Module) else functools.partial(call, i) for i, r in enumerate(pending)]
        scores = stock(calls)
        findings.failures += [(failure, _rows(samples, failure.rows)) for failure in batch.failures]
        return scores

    def conclude(self, samples: list[OmniSample], scores: torch.Tensor, findings: Findings) -> torch.Tensor:
        """Report what the calls on a whole batch found, and return its `scores` with the missing ones filled in."""
        self._log_no_answers(findings.unanswered, len(scores))
        if not self._timeout:
            return scores
        never_finite = [(one, _rows(samples, one.rows)) for one in self._never_finite(scores, len(samples))]
        self._handle_failures(findings.failures + never_finite)
        self._report_missing(scores, samples)
        return self.filled(scores, samples)

    def _log_no_answers(self, local: dict[int, list[str]], total: int) -> None:
        backend, ranks = self._backend, self._backend.gather([local])
        for index in local:
            name, texts = self._names[index], [text for rank in ranks for text in rank[index]]
            if not (texts or self._answers.knows(name) or (is_built_in(name) and name != "omni_format")):
                continue  # it may read no answer at all
            share = len(texts) / max(total, 1)
            backend.log({f"omni/no_answer/{name}": share})
            if backend.training:
                backend.warn("no_answer", self._answers.unread(name, share, texts))

    def _never_finite(self, scores: torch.Tensor, rows: int) -> list[Failure]:
        """Return a failure for each reward that gave non-finite values which cannot be excused.

        NaN may mark another task's rows, so it is accepted from a reward that has given a finite score in this run, as
        long as some reward scores this batch.
        """
        finite, broken = scores.isfinite().any(0).tolist(), scores.isinf().any(0).tolist()
        self._ever_finite |= {index for index, gave in enumerate(finite) if gave}
        return [
            Failure(index, "non_finite", "gave NaN or infinity, and no finite score.", "", tuple(range(rows)))
            for index in range(len(finite))
            if broken[index] and not (index in self._ever_finite and any(finite))
        ]

    def check_columns(self, datasets: dict[str, Any], multi_turn: bool) -> None:
        """Raise ConfigError if a data set lacks a column that a reward needs."""
        supplied = {"trajectory_inputs", "images", "videos", "audios"} if multi_turn else set()
        for rows, dataset in datasets.items() if self._backend.settings.reward_guard else ():
            if not isinstance(columns := getattr(dataset, "column_names", None), list):  # a stream has none
                continue
            for name, reward in zip(self._names, self._rewards, strict=False):
                if not isinstance(reward, torch.nn.Module):
                    require_columns(name, [c for c in dataset_columns(reward) if c not in supplied], rows, columns)

    def _handle_failures(self, local: list[tuple[Failure, list[str]]]) -> None:
        """Gather all ranks' failures and log them. Raise if a reward is misconfigured, or has failed too often."""
        backend, step = self._backend, self._backend.step
        failed: dict[int, tuple[Failure, list[str]]] = {}
        # One rank's passing fault must not hide another's permanent one.
        for failure, rows in sorted(backend.gather(local), key=lambda found: found[0].kind != "misconfigured"):
            failed.setdefault(failure.reward, (failure, rows))
        self._in_a_row = Counter({index: self._in_a_row[index] + 1 for index in failed})
        backend.log({"omni/reward_failures": len(failed)})
        for index, (failure, rows) in failed.items():
            name, count = self._names[index], self._in_a_row[index]
            where = f"In step {step + 1}, on {some_of(rows, 'or')}, the reward {name}"
            if failure.kind != "non_finite":  # those are recorded with their count
                self._record(name, failure.kind, failure.cause, rows, traceback=failure.traceback)
            if failure.kind == "misconfigured":
                raise ConfigError(f"{where} could not be used. {failure.cause}{self._give_up(name, failure)}")
            if count > backend.settings.max_reward_failures:
                raise RewardError(
                    f"{where} {failure.cause}\n{failure.traceback}It has failed on {count} batches in a row "
                    "(OMNI_GRPO_MAX_REWARD_FAILURES). Fix it, or have it return None where it has no score."
                    + self._give_up(name, failure)
                )
            logger.warning(f"{where} {failure.cause}\n{failure.traceback}Scores it did not give count as missing.")

    def _give_up(self, name: str, failure: Failure) -> str:
        """Save a checkpoint on all ranks, record the run's end, and return how to resume."""
        backend, checkpoint = self._backend, self._backend.save()
        backend.events.record("gave_up", step=backend.step, cause=f"{name} {failure.cause}", checkpoint=checkpoint)
        return f" {how_to_resume(checkpoint)}" if checkpoint else ""

    def _report_missing(self, scores: torch.Tensor, samples: list[OmniSample]) -> None:
        """Log the scores that are missing or not finite. Every rank holds the same, so all take the same branches."""
        backend, broken = self._backend, scores.isinf().cpu()
        if broken.any():
            rows = self._backend.gather([describe(sample.as_row()) for sample in samples])
            for name, column in zip(self._names, broken.T, strict=True):
                if blamed := [row for row, bad in zip(rows, column, strict=True) if bad]:
                    cause, distinct = f"gave a value that is not finite to {len(blamed)}", list(dict.fromkeys(blamed))
                    cause += f" of {len(rows)} completions"
                    logger.warning(f"The reward {name} {cause}, of {some_of(distinct, 'and')}. They count as missing.")
                    self._record(name, "non_finite", cause, distinct)
        missing = ~scores.isfinite().cpu()
        unscored = int(missing.all(1).sum()) if missing.numel() else 0
        backend.log({"omni/non_finite_rewards": int(broken.sum()), "omni/unscored_completions": unscored})

    def filled(self, scores: torch.Tensor, samples: list[OmniSample]) -> torch.Tensor:
        """Return `scores`, (completions, rewards), with missing and non-finite ones filled in from their group."""
        if not self._timeout or scores.isfinite().all():
            return scores
        backend, scores = self._backend, scores.masked_fill(scores.isinf(), torch.nan)
        if backend.args.scale_rewards == "gdpo":  # which leaves missing scores out by itself
            return scores
        if backend.whole_groups:
            return fill_within_groups(scores, [index // backend.group_size for index in range(len(scores))])
        requests, prompts = zip(*self._backend.gather([(s.request_id, s.prompt_id) for s in samples]), strict=True)
        return fill_within_groups(fill_within_groups(scores, requests), prompts)  # a request's turns must agree

    def _record(self, name: str, kind: str, cause: str, rows: list[str], **more: str) -> None:
        step = self._backend.step
        self._backend.events.record("reward_failure", step=step, reward=name, kind=kind, cause=cause, rows=rows, **more)


def fill_within_groups(scores: torch.Tensor, groups: Sequence[Hashable]) -> torch.Tensor:
    """Return `scores`, (completions, rewards), with each NaN replaced by its group's mean for that reward.

    ms-swift's sum of rewards counts a NaN as 0, whereas the mean neither rewards nor punishes. Where a whole group has
    no score from a reward, the NaNs stay: that reward then adds the same to each member.
    """
    members: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    filled = scores.to("cpu", torch.float64, copy=True)  # in which the mean of equal scores is that score
    for indices in members.values():
        block = filled[indices]
        filled[indices] = torch.where(block.isnan(), block.nanmean(0), block)
    return filled.to(scores)


def dataset_columns(reward: BatchReward) -> list[str]:
    """Return the columns that the data set must have for a reward, beyond those that the trainer supplies."""
    supplied = {*OmniSample(messages=[]).to_reward_row(), "trainer_state"}
    return [column for column in required_columns(reward) if column not in supplied]


def _rows(samples: list[OmniSample], positions: tuple[int, ...]) -> list[str]:
    return list(dict.fromkeys(describe(samples[position].as_row()) for position in positions))
