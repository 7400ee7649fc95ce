"""A background reward runs while the trainer does other work, and fails as any other reward does."""

import asyncio
import threading

import pytest
import torch

from swift_omni_grpo import Settings, reward
from swift_omni_grpo.errors import ConfigError, RewardError
from tests.support.runs import read_lines, wait_for


class Judge:
    """Gives the number in a completion, and remembers its event loops."""

    background = True

    def __init__(self):
        self.loops, self.may_answer = set(), threading.Event()

    async def __call__(self, completions, **_):
        self.loops.add(asyncio.get_running_loop())
        while not self.may_answer.is_set() or "stuck" in completions:
            await asyncio.sleep(0.01)
        return [float(text) for text in completions]


@pytest.fixture
def rollout(tmp_path):
    """rollout(*groups) starts each group of two, and returns a function that scores them as parts of one batch."""
    from swift.rl_core.grpo_algorithm import compute_rewards_per_func

    from swift_omni_grpo.records import OmniSample
    from swift_omni_grpo.rewards.scoring import Findings, Scoring
    from tests.support.backend import OneRank

    backend = OneRank(tmp_path, Settings(reward_timeout=1, max_reward_failures=1), group_size=2, whole_groups=True)
    scoring = Scoring(backend, [lambda texts, **_: list(map(len, texts)), judge := Judge()], ["length", "judge"])

    def stock(samples):
        return lambda rewards: compute_rewards_per_func(samples, rewards, None, "cpu")

    def start(*texts, parts=1):
        turn = lambda text: [{"role": "user", "content": f"Say {text}"}, {"role": "assistant", "content": text}]  # noqa: E731
        samples = [OmniSample(messages=turn(text)) for text in texts]
        started = [scoring.start(samples[at : at + 2], None) for at in range(0, len(texts), 2)]

        def finish():
            wait_for(lambda: all(group.has_finished() for group in started), 30, "the rewards")
            findings, size, scores = Findings(), len(started) // parts, []
            for at in range(0, len(started), size):
                part = samples[2 * at : 2 * (at + size)]
                scores.append(scoring.call(part, stock(part), findings, started[at : at + size]))
            return scoring.conclude(samples, torch.cat(scores), findings)[:, 1].nan_to_num(-1).tolist()

        finish.started, finish.at_once = started, lambda: scoring.score(samples, stock(samples))[:, 1].tolist()
        return finish

    start.judge = judge
    return start


def test_it_runs_meanwhile_and_always_on_one_loop(rollout):
    finish = rollout("1", "2", "3", "4")
    wait_for(lambda: rollout.judge.loops, 10, "its start")
    assert not any(group.has_finished() for group in finish.started)
    rollout.judge.may_answer.set()
    assert finish() == finish.at_once() == [1, 2, 3, 4] and len(rollout.judge.loops) == 1


@pytest.mark.parametrize(("bad", "kind"), [("stuck", "timeout"), ("no number", "raised")])
def test_a_failure_costs_its_group_and_names_its_rows(bad, kind, rollout, tmp_path):
    rollout.judge.may_answer.set()
    assert rollout("1", "2", bad, "4")() == [1, 2, -1, -1]
    (event,) = read_lines(next(tmp_path.rglob("events.jsonl")))
    assert (event["reward"], event["kind"]) == ("judge", kind) and bad in event["rows"][0]


def test_the_parts_of_a_rollout_count_as_one_failed_batch(rollout):
    rollout.judge.may_answer.set()
    assert rollout(*["?"] * 6, parts=3)() == [-1] * 6
    with pytest.raises(RewardError, match="failed on 2 batches in a row"):
        rollout(*["?"] * 6, parts=3)()


def test_a_function_that_would_block_the_loop_is_refused():
    with pytest.raises(ConfigError, match="must be an `async def`"):
        reward(background=True)(lambda completion: 1)
