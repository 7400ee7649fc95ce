import functools
import math
import random

import pytest
import torch

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.guards.learning import AnswerWatch, SignalWatch
from swift_omni_grpo.guards.norms import Squares, worst_modules
from swift_omni_grpo.guards.spikes import FILE, NormHistory
from swift_omni_grpo.rewards.scoring import fill_within_groups
from swift_omni_grpo.settings import Settings

CPU = torch.device("cpu")


def skipped(norms, history=None):
    history = history or NormHistory(Settings().spike_factor)
    return [step for step, norm in enumerate(norms, 1) if not history.accepts(norm)]


def healthy(seed, steps=2000):
    """Stretches of equal rewards (no norm, or the KL term's) between stretches that swing a thousandfold."""
    rng, norms = random.Random(seed), []
    level = 10 ** rng.uniform(-2, 0.5)
    while len(norms) < steps:
        quiet = rng.choice([0, 1e-7, 1e-3])
        norms += [quiet * rng.random() for _ in range(rng.choice([0, 3, 200]))]
        norms += [level * 10 ** rng.uniform(-1.5, 1.5) * (rng.random() < 0.6) for _ in range(rng.choice([1, 10, 100]))]
    return norms


def test_healthy_runs_are_left_alone():
    assert [skipped(healthy(seed)) for seed in range(50)] == [[]] * 50


@pytest.mark.parametrize(
    "norms",
    [
        [0.0] * 100 + [80.0],
        [1e-6] * 100 + [900.0],
        [3000.0, 900.0, 5000.0] * 20,
        [1.1**step for step in range(100)],
        [0.5] * 10 + [40.0] * 10 + [3000.0],
    ],
    ids=["after zeros", "after KL alone", "large throughout", "growing slowly", "a new level"],
)
def test_what_is_no_spike(norms):
    assert skipped(norms) == []


@pytest.mark.parametrize("bad", [1e7, math.inf, math.nan])
@pytest.mark.parametrize("before", [[], [0.0], [0.7], [9000.0], healthy(0)])
def test_an_explosion_is_skipped_with_or_without_history(before, bad):
    assert skipped([*before, bad, 0.5]) == [len(before) + 1]


def test_a_blow_up_cannot_raise_its_own_limit():
    assert skipped([0.5] * 20 + [90.0, 8e3, 7e5, 7e5, 7e5]) == [22, 23, 24, 25]


def test_only_a_real_update_ends_a_run_of_skips():
    history = NormHistory(100)
    skipped([math.nan, 0.0, math.nan], history)
    assert history.in_a_row == 2
    skipped([0.3, math.nan], history)
    assert (history.in_a_row, history.skipped) == (1, 3)


def test_the_history_survives_a_resume(tmp_path):
    first, resumed, older = NormHistory(100), NormHistory(100), NormHistory(100)
    older.resume(tmp_path)
    skipped([2.0] * 10 + [math.nan], first)
    first.save(tmp_path)
    resumed.resume(tmp_path)
    assert (resumed.limit, resumed.skipped, resumed.in_a_row, older.limit) == (200, 1, 0, 1e4)
    (tmp_path / FILE).write_text("{")
    with pytest.raises(ConfigError, match="Delete it"):
        resumed.resume(tmp_path)


def three_layers(*values, dtype=torch.float32):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False, dtype=dtype) for _ in values))
    return model, [(p, v and torch.full_like(p, v)) for p, v in zip(model.parameters(), values, strict=True)]


def test_norms_are_unscaled_shared_between_copies_and_do_not_overflow_in_half_precision():
    _, gradients = three_layers(60000, None, 30000, dtype=torch.float16)
    assert Squares.of(gradients, CPU, scale=30000, copies=2).values.tolist() == [8, 2]
    assert Squares.of([], CPU).values.sum() == 0


def test_the_worst_modules_are_summed_over_ranks_and_nan_is_traced_to_its_last_module():
    model, gradients = three_layers(1, 3, 2)
    shares = Squares.of(gradients, CPU, copies=4).by_module(model)
    assert list(worst_modules(shares * 4, 2).items()) == [("1", 6), ("2", 4)]
    model, gradients = three_layers(math.inf, math.nan, 1e9)
    assert list(worst_modules(Squares.of(gradients, CPU).by_module(model))) == ["1", "0"]


def test_a_missing_score_takes_its_groups_mean():
    nan = math.nan
    scores = torch.tensor([[1, nan], [nan, nan], [0, nan], [0.1, 1], [0.1, 0], [nan, nan]])
    expected = torch.tensor([[1, nan], [0.5, nan], [0, nan], [0.1, 1], [0.1, 0], [0.1, 0.5]])
    torch.testing.assert_close(fill_within_groups(scores, "aaabbb"), expected, rtol=0, atol=0, equal_nan=True)


def warned(method, values, *more):
    return [number for number, value in enumerate(values, 1) if method(value, *more)]


def test_flat_rewards_draw_one_warning_for_each_long_stretch():
    assert warned(SignalWatch(64).flat_groups, [1] * 19 + [0.9] + [1] * 50 + [0] + [1] * 20, 0.0) == [40, 91]


@pytest.mark.parametrize(("length", "paid", "expected"), [(64, 0, [8, 33]), (64, 1, [8, 33]), (1, 0, []), (2, 5, [])])
def test_cut_off_completions_draw_a_warning_unless_they_are_paid_or_of_one_token(length, paid, expected):
    rollouts = [[n < cut for n in range(20)] for cut in [20, 0, 0, 0, 0] + [18] * 20 + [0] * 5 + [20] * 3]
    scores = [[float(n < paid), float("nan")] for n in range(20)]
    assert warned(SignalWatch(length).cut_off, rollouts, scores) == expected


def test_a_collapse_draws_a_warning_while_a_few_groups_still_differ():
    assert warned(SignalWatch(64).collapse, [0.5] * 20 + [0.95] * 30 + [0.2] * 10 + [1] * 10, 0.1) == [28, 69]
    watch = SignalWatch(64)
    *_, said = (watch.collapse(0.95, entropy) for entropy in [1.4] + [0.02] * 9)
    assert "95% of the groups" in said and "0.02 a token, from at most 1.4" in said and "omni-grpo filter" in said


def test_unread_answers_draw_one_warning_for_each_stretch_and_each_reward():
    watch, shares = AnswerWatch(), [0.5] * 10 + [0.2] * 5 + [0.5] * 5 + [0] * 5 + [1] * 3
    for reward in ("first", "second"):
        assert not watch.knows(reward)
        assert warned(functools.partial(watch.unread, reward), shares, ["maybe"]) == [5, 27]
