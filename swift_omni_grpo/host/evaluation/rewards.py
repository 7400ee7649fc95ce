"""Calls any reward that `--reward_funcs` can name, with the columns that the trainer would give it."""

import asyncio
import dataclasses
import difflib
import inspect
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from swift_omni_grpo.datasets.rows import Problem, Row
from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.evaluation.results import Answer, Answered
from swift_omni_grpo.host.patching import seam
from swift_omni_grpo.rewards import registry
from swift_omni_grpo.rollout.deadline import in_background, within
from swift_omni_grpo.settings import Settings

logger = logging.getLogger("swift")
Case = tuple[Answered, Answer]


class Scorer:
    def __init__(self, names: Sequence[str], rows: Sequence[Row], arguments: Mapping[str, Any]) -> None:
        self._settings = Settings.load()
        self._columns = dict.fromkeys(name for row in rows for name in row.values)
        defaults = {f.name: f.default for f in dataclasses.fields(seam("swift.arguments:RLHFArguments"))}
        self._rewards = {name: _build(name, SimpleNamespace(**defaults | dict(arguments))) for name in names}
        self._failing: Counter[str] = Counter()
        self._loop = asyncio.new_event_loop()
        in_background(self._loop.run_forever, "rewards")

    def __call__(self, rows: Sequence[Answered]) -> list[Problem]:
        cases = [(row, answer) for row in rows for answer in row.answers.values()]
        problems = [problem for name in self._rewards for problem in self._score(name, cases)] if cases else []
        return list(dict.fromkeys(problems))

    def _score(self, name: str, cases: list[Case]) -> list[Problem]:
        try:
            scores = within(self._settings.reward_timeout, name, lambda: self._call(name, cases))
        except ConfigError:
            raise
        except Exception as error:
            if len(cases) > 1:
                return [problem for case in cases for problem in self._score(name, [case])]
            logger.warning(f"{name} failed.", exc_info=error)
            cases[0][1].scores[name] = None
            return [Problem(cases[0][0].line, f"{name}: {error!r}")]
        for (_, answer), score in zip(cases, scores, strict=True):
            answer.scores[name] = float(score) if score is not None and math.isfinite(score) else None
        return []

    def _call(self, name: str, cases: list[Case]) -> Any:
        columns = seam("swift.dataset:RowPreprocessor.rows_to_batched")([self._reward_row(*case) for case in cases])
        scores = self._rewards[name]([answer.completion for _, answer in cases], trainer_state=None, **columns)
        return asyncio.run_coroutine_threadsafe(scores, self._loop).result() if inspect.iscoroutine(scores) else scores

    def _reward_row(self, row: Answered, answer: Answer) -> dict[str, Any]:
        sample = seam("swift.rl_core.data:GRPOSample").from_row(self._columns | row.row)
        sample.messages.append({"role": "assistant", "content": answer.completion})
        sample.finish_reason, sample.response_token_ids = answer.finish_reason, [answer.token_ids]
        return sample.to_reward_row()


def _build(name: str, args: Any) -> Any:
    orms = seam("swift.rewards:orms")
    if name not in orms:
        nearest = difflib.get_close_matches(name, orms, n=1)
        hint = f"Did you mean {nearest[0]}? " if nearest else ""
        raise ConfigError(f"There is no reward named {name!r}. {hint}Load one of your own with --external_plugins.")
    return orms[name](args=args)
