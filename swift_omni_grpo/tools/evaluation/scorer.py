"""Calls any reward that `--reward_funcs` can name, guarded as in training and with the same columns."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace

from swift.arguments import RLHFArguments
from swift.dataset import RowPreprocessor
from swift.rewards import orms

from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.records import reward_row
from swift_omni_grpo.rewards.guard import BatchReward, Failure, GuardedBatch
from swift_omni_grpo.rewards.registry import require_columns
from swift_omni_grpo.rewards.scoring import dataset_columns
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.measures import ERROR_RATES, corpus_figure
from swift_omni_grpo.tools.evaluation.results import Answered, Record
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import suggestion


class Scorer:
    """Scores answers with the named rewards."""

    def __init__(self, names: Sequence[str], rows: Sequence[Row], flags: Record, settings: Settings) -> None:
        """Build the rewards, and check that the rows have their columns.

        `flags` are for rewards that read them, such as `cosine`. Training's defaults fill the gaps.
        """
        self._settings = settings
        self._columns = dict.fromkeys(name for row in rows for name in row.values)
        fields = dataclasses.fields(RLHFArguments)
        args = SimpleNamespace(**{field.name: field.default for field in fields} | flags)
        self._rewards = {name: _build(name, args) for name in names}
        self._in_a_row: Counter[str] = Counter()  # failed rows, by reward
        for name, reward in self._rewards.items():
            require_columns(name, dataset_columns(reward), "rows", self._columns)

    def score(self, rows: Sequence[Answered]) -> list[Problem]:
        """Fill in each answer's scores, and return the rows on which a reward failed."""
        return [problem for name in self._rewards for problem in self._score(name, rows)]

    def _score(self, name: str, rows: Sequence[Answered]) -> list[Problem]:
        cases = []
        for row, answers in rows:
            for answer in itertools.chain(*answers.values()):
                answer.scores[name] = None
                # A clip without words has no rate of its own. The corpus's counts it.
                if not (row.values.get("solution") == "" and corpus_figure(name, row.values) in ERROR_RATES):
                    cases.append((row.values, answer))
        if not cases:
            return []
        given = [
            reward_row(self._columns | row, a.completion, a.finish_reason, a.token_ids, **a.rollout_infos)
            for row, a in cases
        ]
        columns = RowPreprocessor.rows_to_batched(given)
        batch = GuardedBatch([self._rewards[name]], self._settings.reward_timeout)
        scores = batch.score(0, [answer.completion for _, answer in cases], **{"trainer_state": None} | columns)
        for (_, answer), score in zip(cases, scores, strict=True):
            answer.scores[name] = score if score is not None and math.isfinite(score) else None
        if not batch.failures:
            self._in_a_row[name] = 0
            return []
        if len(rows) > 1:  # so that one row does not cost the others their scores
            return [problem for row in rows for problem in self._score(name, [row])]
        return [self._count_failure(name, rows[0][0].line, batch.failures[0])]

    def _count_failure(self, name: str, line: int, failure: Failure) -> Problem:
        """Return the row's problem, or raise if the reward is misconfigured or has failed too often."""
        where = f"On line {line}, the reward {name}"
        logger.warning(f"{where} {failure.cause}\n{failure.traceback}")
        if failure.kind == "misconfigured":
            raise ConfigError(f"{where} could not be used. {failure.cause}")
        self._in_a_row[name] += 1
        if self._in_a_row[name] > self._settings.max_reward_failures:
            raise RewardError(
                f"{where} {failure.cause}\nIt has failed on {self._in_a_row[name]} rows running "
                "(OMNI_GRPO_MAX_REWARD_FAILURES). The log has the tracebacks."
            )
        return Problem(line, f"{name} {failure.cause}")


def _build(name: str, args: SimpleNamespace) -> BatchReward:
    if name not in orms:
        hint = f"{suggestion(name, orms, '')} Load one of your own with --external_plugins."
        raise ConfigError(f"There is no reward named {name!r}. {hint.strip()}")
    return orms[name](args=args)
