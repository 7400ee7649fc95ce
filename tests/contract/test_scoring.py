"""The reward guard around ms-swift's own scoring and advantages."""

import asyncio
import json
import math

import pytest
import torch

from swift_omni_grpo.errors import ConfigError, RewardError
from swift_omni_grpo.rewards import lookup
from swift_omni_grpo.settings import Settings

ANSWERS = ["<answer>1/2</answer>", "<answer>0.5</answer>", "<answer>3</answer>", "<answer>4</answer>"]


@pytest.fixture
def scoring(tmp_path):
    """scoring(*rewards) gives a function that scores ANSWERS, as one group, and returns their advantages."""
    from datasets import Dataset
    from swift.rl_core.advantage import compute_advantages
    from swift.rl_core.grpo_algorithm import compute_rewards_per_func

    from swift_omni_grpo.records import OmniSample
    from swift_omni_grpo.rewards.scoring import Scoring
    from tests.support.backend import OneRank

    def build(*rewards, turns=False, **settings):
        backend = OneRank(tmp_path, Settings(**settings), log=build.metrics.update, whole_groups=not turns)
        guard = Scoring(backend, list(rewards), [getattr(reward, "__name__", "orm") for reward in rewards])
        guard.check_columns({"training rows": Dataset.from_dict({"messages": [[]], "solution": ["0.5"]})}, False)
        samples = [
            OmniSample(
                messages=[{"role": "user", "content": f"Question {index}"}, {"role": "assistant", "content": answer}],
                extra={"solution": "0.5"},
                request_id=str(index // 2),
            )
            for index, answer in enumerate(ANSWERS)
        ]

        def advantages():
            scores = guard.score(samples, lambda guarded: compute_rewards_per_func(samples, guarded, None, "cpu"))
            return compute_advantages(scores, torch.ones(len(rewards)), 4, scale_rewards="none")[0].tolist()

        return advantages

    build.metrics = {}
    return build


def test_ms_swifts_accuracy_keeps_its_signal_timeouts(scoring):
    from swift.rewards import orms

    assert scoring(orms["accuracy"]())() == [0.5, 0.5, -0.5, -0.5]


@pytest.mark.parametrize("missing", [None, math.nan, math.inf, -1e300])
def test_a_completion_without_a_score_is_neither_rewarded_nor_punished(scoring, missing):
    def partial(completions, **columns):
        return [6, 4, missing, 5]

    assert scoring(partial)() == [1, -1, 0, 0]
    assert scoring(partial, reward_guard=False)()[2] != 0


def test_the_turns_of_one_request_keep_one_score(scoring):
    assert scoring(lambda completions, **columns: [1, None, 0, 0], turns=True)() == [0.5, 0.5, -0.5, -0.5]


def test_a_reward_that_keeps_failing_stops_the_run_with_its_name_row_and_traceback(scoring, tmp_path):
    works = iter([False, False, True, False, False, False])

    def fragile(completions, **columns):
        lucky = next(works)
        return [1 if lucky or "3" not in text else 1 / 0 for text in completions]

    advantages = scoring(fragile, max_reward_failures=2)
    assert [advantages() for _ in range(5)] == [[0] * 4] * 5
    with pytest.raises(RewardError) as stop:
        advantages()
    for part in ("In step 7, on the row 'Question 2', the reward fragile raised", "1 / 0", "out/checkpoint-6"):
        assert part in str(stop.value)
    events = [json.loads(line)["event"] for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert events == ["reward_failure"] * 5 + ["gave_up"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_reward_that_is_never_finite_stops_the_run_within_the_budget(scoring, value):
    def broken(completions, **columns):
        return [value] * 4

    advantages = scoring(lambda completions, **columns: [1, 1, 0, 0], broken, max_reward_failures=2)
    assert [advantages() for _ in range(2)] == [[0.5, 0.5, -0.5, -0.5]] * 2
    with pytest.raises(RewardError, match=r"(?s)broken gave NaN or infinity.*MAX_REWARD_FAILURES.*return None"):
        advantages()


def test_nan_may_mark_another_tasks_rows_while_some_reward_scores(scoring):
    def sometimes(completions, **columns):
        return [values.pop(0)] * 4

    values = [1] + [math.nan] * 5
    advantages = scoring(lambda completions, **columns: [1, 1, 0, 0], sometimes, max_reward_failures=2)
    assert [advantages() for _ in range(6)] == [[0.5, 0.5, -0.5, -0.5]] * 6
    values = [1] + [math.nan] * 5
    alone = scoring(sometimes, max_reward_failures=2)
    with pytest.raises(RewardError, match="sometimes gave NaN"):
        [alone() for _ in range(6)]
    assert len(values) == 2


def test_the_share_without_an_answer_is_logged_and_a_high_one_draws_a_warning(scoring, tmp_path):
    def omni_number(completions, **columns):
        return lookup("omni_number").score(completions, columns)

    def hedged(completions, **columns):
        return lookup("omni_number").score([f"<answer>{n} or 9</answer>" for n in "12"] + completions[2:], columns)

    advantages = scoring(omni_number, hedged, lambda completions, **columns: [0.0] * 4)
    for _ in range(7):
        advantages()
    shares = {name: value for name, value in scoring.metrics.items() if "no_answer" in name}
    assert shares == {"omni/no_answer/omni_number": 0, "omni/no_answer/hedged": 0.5}
    [warning] = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert "hedged found no answer in 50%" in warning["message"] and ANSWERS[0] in warning["message"]


def test_mistakes_in_the_set_up_stop_at_once(scoring):
    with pytest.raises(ConfigError, match="needs the column 'answer', but the training rows have only messages, sol"):
        scoring(lambda completions, answer, finish_reason, **columns: [])
    with pytest.raises(ConfigError, match="returned 1 for 4 completions"):
        scoring(lambda completions, finish_reason, trainer_state, **columns: 1)()


def test_an_async_reward_works_in_a_notebooks_loop(scoring):
    async def later(completions, **columns):
        return await asyncio.sleep(0, [1, 1, 0, 0])

    async def cell():
        return scoring(later)()

    assert asyncio.run(cell()) == [0.5, 0.5, -0.5, -0.5]
