import json

import pytest
import torch

from swift_omni_grpo.errors import ConfigError, DataError, ParityError
from swift_omni_grpo.guards.mismatch import Gaps, MismatchAlarm
from swift_omni_grpo.guards.sampler import Sampler
from swift_omni_grpo.guards.tokens import Alignment, first_difference
from swift_omni_grpo.media import settings as media_settings
from swift_omni_grpo.records import Turn
from swift_omni_grpo.rollout.replacement import WINDOW, Replacements
from swift_omni_grpo.utils.rows import RowFailure, describe, prompt_key
from tests.support.media import row

STUCK = RowFailure("stuck", "no token came")


def test_equal_tokens_pass_whatever_follows_the_completion():
    assert first_difference([1, 2, 3, 4, 9], turn([1, 2], [3, 4]), str) is None


@pytest.mark.parametrize(
    ("trainer", "at"), [([1, 7, 7, 2, 3], 3), ([1, 7, 7, 7, 7, 2, 3], 4), ([1, 7, 7, 7, 2, 5], 5), ([1, 7], 2)]
)
def test_the_first_different_token_is_shown(trainer, at):
    assert f"part at token {at} " in first_difference(trainer, turn([1, 7, 7, 7, 2], [3]), str)


def test_runs_of_placeholders_are_counted_not_listed():
    assert "trainer: '7' x36 '2'" in first_difference([1] + [7] * 72 + [2], turn([1] + [7] * 36 + [2], []), str)


def turn(prompt, sampled):
    return Turn(prompt, sampled, [-token / 10 for token in sampled], None)


@pytest.mark.parametrize(
    ("turns", "sampled", "misplaced", "absent"),
    [
        ([turn([1], [5, 6]), turn([1, 5, 6, 2], [5, 6])], {1: 1, 2: 1, 4: 2, 5: 2}, [], []),
        ([turn([1], [5, 7, 8]), turn([1, 5, 6, 2], [5, 6])], {1: 1, 4: 2, 5: 2}, [], []),  # cut short, and added to
        ([turn([1], [5, 6]), turn([1, 5, 6, 3], [5, 6])], {1: 1, 2: 1, 4: 2, 5: 2}, [2], []),
        ([turn([9], [8]), turn([1, 5, 6, 2], [5, 6])], {4: 2, 5: 2}, [], [1]),  # a question of the scheduler's own
    ],
)
def test_each_turn_is_found_among_the_trainers_tokens(turns, sampled, misplaced, absent):
    ids = [1, 5, 6, 2, 5, 6]
    found = Alignment(ids, [-100, 5, 6, -100, 5, 6], turns)
    assert found.sampled == {at: (number, -ids[at] / 10) for at, number in sampled.items()}
    assert (found.misplaced, found.absent) == (misplaced, absent)


def gaps(mean, perturbed=None, row="row"):
    """Of 10,000 tokens, each at even odds."""
    distance = {"perturbed_count": 10_000, "perturbed_total": perturbed * 10_000} if perturbed else {}
    return Gaps(10_000, mean * 10_000, (mean, row), 5000, 2500, **distance)


def rollout(alarm, mean, noise):
    return alarm.observe(gaps(mean, noise if alarm.floor and alarm.floor.wants_perturbed else None))


def test_the_alarm_warns_then_stops_and_a_healthy_step_resets_it():
    alarm = MismatchAlarm(True, 0.1, patience=2)
    assert alarm.observe(gaps(0.05)) is None
    assert "most in the cat row" in alarm.observe(gaps(0.2, row="the cat row"))
    assert alarm.observe(gaps(0.05)) is None
    assert alarm.observe(gaps(float("nan")))
    with pytest.raises(ParityError, match="2 rollouts"):
        alarm.observe(gaps(0.2))


def test_no_patience_means_warnings_only():
    alarm = MismatchAlarm(True, None, patience=0)
    assert all(alarm.observe(gaps(gap)) for gap in [0.01] * 5 + [0.7])


@pytest.mark.parametrize(
    ("in_fp32", "near", "far"), [(True, 0.01, 0.03), (True, 0.01, float("inf")), (False, 0.15, 0.7)]
)
def test_a_rollout_that_is_far_off_policy_stops_the_run_at_once(in_fp32, near, far):
    assert "does not match" in MismatchAlarm(in_fp32, None, patience=3).observe(gaps(near, near))
    with pytest.raises(ParityError, match="no update was made"):
        MismatchAlarm(in_fp32, None, patience=3).observe(gaps(far, near))


def test_an_evaluation_does_not_start_the_count_again():
    alarm = MismatchAlarm(True, None, patience=3)
    for _ in range(2):
        assert alarm.observe(gaps(0.01)) and alarm.observe_evaluation(gaps(1e-6)) is None
    assert "does not match" in alarm.observe_evaluation(gaps(0.01))
    with pytest.raises(ParityError, match="3 rollouts"):
        alarm.observe(gaps(0.01))


def test_noise_that_jumps_stays_quiet_and_a_fault_as_large_stops_the_run():
    alarm = MismatchAlarm(False, None, patience=3)
    assert not any(rollout(alarm, noise, noise) for noise in [0.002] * 10 + [0.02] * 10 + [0.002] * 40)
    assert rollout(alarm, 0.02, 0.002) is None and not alarm.wants_full_sync
    assert "this run's own noise" in rollout(alarm, 0.02, 0.002) and alarm.wants_full_sync
    with pytest.raises(ParityError, match="3 rollouts"):
        rollout(alarm, 0.02, 0.002)


def test_a_fault_that_creeps_in_does_not_become_the_floor_and_one_just_over_it_only_warns():
    alarm = MismatchAlarm(False, None, patience=3)
    said = [rollout(alarm, 0.002 * 1.005**step, 0.002) for step in range(200)]
    assert not any(said[:100]) and all(said[170:])


def test_a_first_rollout_that_agrees_to_the_bit_does_not_make_rounding_a_fault():
    alarm = MismatchAlarm(False, None, patience=3)
    assert not any(rollout(alarm, gap, 0.008) for gap in [1e-5] + [0.0024] * 10)
    assert rollout(alarm, 0.008, 0.008) is None and rollout(alarm, 0.008, 0.008)


def test_a_first_rollout_that_is_far_off_stops_the_run():
    alarm = MismatchAlarm(False, None, patience=3)
    assert rollout(alarm, 0.2, 0.2) and rollout(alarm, 0.2, 0.2)
    with pytest.raises(ParityError):
        rollout(alarm, 0.2, 0.2)


def test_a_released_models_one_word_answers_are_under_the_ceiling():
    """All tokens are uncertain, and few differ. Figures as SmolVLM's in bf16."""
    alarm, rollouts = (
        MismatchAlarm(False, None, patience=3),
        {"count": 32, "uncertainty": 21, "uncertainty_squares": 40},
    )
    assert not any(
        alarm.observe(Gaps(total=32 * 0.13, perturbed_count=32, perturbed_total=4, **rollouts)) for _ in range(5)
    )
    assert "does not match" in alarm.observe(Gaps(total=32 * 0.4, perturbed_count=32, perturbed_total=4, **rollouts))


def test_one_uncertain_token_decides_nothing_unless_it_is_far_off():
    """A policy that has nearly learnt its task: eight completions share the one token that is in doubt."""
    alarm, one = MismatchAlarm(False, None, patience=3), {"count": 24, "uncertainty": 4, "uncertainty_squares": 16}
    for _ in range(3):
        alarm.observe(Gaps(96, 4, uncertainty=40, uncertainty_squares=140, perturbed_count=96, perturbed_total=5))
    assert not any(
        alarm.observe(Gaps(total=8 * gap, perturbed_count=24, perturbed_total=0.01, **one)) for gap in (0.2, 0.6, 0.4)
    )
    assert "does not match" in alarm.observe(Gaps(total=8 * 2.0, perturbed_count=24, perturbed_total=0.01, **one))


def test_a_limit_of_the_users_is_the_only_one():
    alarm = MismatchAlarm(False, 0.3, patience=3)
    assert not any(rollout(alarm, mean, 0.001) for mean in [0.001] * 5 + [0.25] * 5)
    assert "limit of 0.3;" in rollout(alarm, 0.31, 0.001)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(), 0.3),
        (Sampler(top_k=2), 0.3 / 0.8),
        (Sampler(top_p=0.9), 0.3 / 0.95),
        (Sampler(min_p=0.5), 0.3 / 0.8),
        (Sampler(top_k=1), 0.3 / 0.8),  # a sampled token stays in, though outside the cut
        (Sampler(repetition_penalty=2), 0.3 / 0.75),  # 0.5 becomes 0.25
        (Sampler(temperature=0.5), 0.09 / 0.365),
    ],
)
def test_the_sampler_gives_vllms_probabilities(sampler, expected):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    assert sampler.log_probs(logits, [[0, 0, 1]]).exp().item() == pytest.approx(expected)


def test_a_media_difference_names_both_values():
    media_settings.require_same({"FPS": 2}, {"FPS": 2.0}, "the server")
    with pytest.raises(ConfigError, match=r"FPS is 4\.0 on the trainer and 2\.0 on the server\."):
        media_settings.require_same({"FPS": 4.0, "A": 1}, {"FPS": 2.0, "A": 1}, "the server")


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', json.dumps({"format": 2, "settings": {}})])
def test_an_unreadable_settings_file_is_named(tmp_path, text):
    (tmp_path / media_settings.FILE).write_text(text)
    with pytest.raises(ConfigError, match=media_settings.FILE):
        media_settings.load(tmp_path)


def test_one_question_on_two_videos_is_two_prompts():
    first, second = (row("<video>Which?", videos=[name]) for name in ("a.mp4", "b.mp4"))
    assert prompt_key(first) != prompt_key(second)
    assert prompt_key(first) == prompt_key(first | {"uuid": "x", "audios": [], "solution": "B"})


def test_a_row_is_named_briefly():
    named = describe(row("Why? " * 100, videos=["a.mp4", ["f0.png", "f1.png"]], images=["A" * 5000]))
    assert named.endswith("with <inline data>, a.mp4, 2 frames from f0.png") and len(named) < 160


def test_all_ranks_draw_the_same_replacements_and_never_a_known_bad_one():
    rows = [row(str(number)) for number in range(4)]
    ranks = [Replacements(rows, seed=1, budget=5) for _ in range(2)]
    for rank in ranks:
        rank.failed(prompt_key(rows[0]), "row 0", STUCK)
    first, second = ([rank.draw() for _ in range(50)] for rank in ranks)
    assert first == second and rows[0] not in first


def test_the_budget_ends_frequent_failures_and_forgives_rare_ones():
    replacements = Replacements([row("x")], seed=0, budget=2)
    for number in range(10):
        assert replacements.failed(str(number), "a row", STUCK)
        assert not replacements.failed(str(number), "a row", STUCK)
        for _ in range(WINDOW):
            replacements.served()
    with pytest.raises(DataError, match=r"OMNI_GRPO_MAX_REPLACED=2.*row c: no token came"):
        for name in "abc":
            replacements.failed(name, f"row {name}", STUCK)


def test_a_data_set_of_bad_rows_ends_the_run():
    replacements = Replacements([row("x")], seed=0, budget=5)
    replacements.failed(prompt_key(row("x")), "the row", STUCK)
    with pytest.raises(DataError, match="No row of the data set"):
        replacements.draw()
