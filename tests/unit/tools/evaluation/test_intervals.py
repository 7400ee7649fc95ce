"""The intervals' coverage in seeded simulations. `pytest -s -m exhaustive` prints the figures of the docs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_omni_grpo.tools.evaluation.intervals import Statistic, estimate, mean_of

LAYOUTS = {
    "50 rows": [1] * 50,
    "30 clips of 10": [10] * 30,
    "5 clips of 10": [10] * 5,
    "3 clips of 10": [10] * 3,
    "uneven clips": [1] * 20 + [5] * 5 + [40, 80],
}
KINDS = ["right or wrong", "graded", "wer"]


def draw(random, kind, clips, case):
    """Return the statistics to add, those to subtract, and the true value. Each clip has its own difficulty."""
    lengths = random.integers(1, 20, len(clips)) if kind == "wer" else np.ones(len(clips))

    def counts(mean):
        chance = random.beta(2 * mean, 2 * (1 - mean), clips[-1] + 1)[clips]
        if kind == "graded":
            return random.beta(8 * chance + 1e-9, 8 * (1 - chance) + 1e-9)
        return random.binomial(lengths.astype(int), chance)

    def statistic(values):
        return Statistic(np.column_stack([values, lengths]).astype(float), high=math.inf if kind == "wer" else 1)

    first = counts(0.2)
    if case == "alone":
        return [statistic(first)], [], 0.2
    if case == "paired":
        return [statistic(counts(0.3))], [statistic(first)], 0.1
    second = np.where(random.random(len(clips)) < 0.02, lengths, first)
    return [statistic(second)], [statistic(first)], 0.02 * 0.8


def coverage(kind, layout, case, draws):
    random, clips, covered = np.random.default_rng(0), np.repeat(range(len(LAYOUTS[layout])), LAYOUTS[layout]), 0
    for _ in range(draws):
        added, subtracted, truth = draw(random, kind, clips, case)
        low, high = estimate(clips.tolist(), added, subtracted)["interval"]
        covered += low <= truth <= high
    print(f"\n{kind}, {layout}, {case}: {covered / draws:.1%}")
    return covered / draws


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("layout", "case"), [("30 clips of 10", "alone"), ("30 clips of 10", "paired"), ("50 rows", "2% differ")]
)
def test_coverage(kind, layout, case):
    assert coverage(kind, layout, case, 1000) >= 0.93


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["alone", "paired", "2% differ"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_coverage_in_many_draws(kind, layout, case):
    assert coverage(kind, layout, case, 5000) >= 0.93


def test_a_perfect_score_and_no_change_are_not_certain():
    right = mean_of([1.0] * 20)
    assert estimate(range(20), [right])["interval"] == pytest.approx([0.839, 1], abs=1e-3)
    assert estimate(range(20), [right], [right])["interval"] == pytest.approx([-0.161, 0.161], abs=1e-3)


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 0.3, 0.1, -2, 7]), min_size=2, max_size=30))
def test_an_interval_holds_its_value_and_has_a_width(scores):
    clips, mean = range(len(scores)), mean_of(scores)
    for found in (estimate(clips, [mean]), estimate(clips, [mean], [mean])):
        low, high = found["interval"]
        assert low - 1e-9 <= found["value"] <= high + 1e-9 and high - low > 0.01


def test_asking_again_about_a_clip_adds_no_certainty():
    scores = [0, 1, 1, 0.5] * 5
    once, often = estimate(range(20), [mean_of(scores)]), estimate([*range(20)] * 10, [mean_of(scores * 10)])
    assert often["interval"] == pytest.approx(once["interval"])


def test_one_clip_gives_no_interval_and_no_score_no_value():
    assert estimate("aab", [mean_of([1, 0, None])]) == {"value": 0.5, "interval": None}
    assert estimate("ab", [mean_of([None, None])]) == {"value": None, "interval": None}
