"""Who shares what, and the way back from a packed row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swift_omni_grpo.compute.clips import ClipPool
from swift_omni_grpo.compute.layout import advice, prompt_passes
from swift_omni_grpo.compute.packing import Packing, Row


def video(pixels, seconds=1.0):
    grid = torch.tensor([[len(pixels) // 4, 2, 2]])
    return {"pixel_values_videos": pixels, "video_grid_thw": grid, "video_second_per_grid": torch.tensor([seconds])}


def row(prompt, completion, media=None):
    return Row.of([*prompt, *completion], [-100] * len(prompt) + completion, media, {99})


def test_media_are_equal_by_every_value_and_by_their_timing():
    pool, pixels = ClipPool(), torch.rand(400, 30)
    other = pixels.clone()
    other[0, 1] += 1e-3  # not among the values that pick the candidates
    first = pool.media_of(video(pixels))
    assert pool.media_of(video(pixels.clone())) == first
    assert pool.media_of(video(other)) != first
    slower = pool.media_of(video(pixels, 2.0))
    assert slower != first and slower.videos == first.videos


def test_an_audio_clip_is_the_same_however_it_was_padded():
    pool, mel = ClipPool(), torch.rand(1, 8, 50)
    padded = [
        {"input_features": mel[..., :width], "feature_attention_mask": (torch.arange(width) < 30)[None]}
        for width in (30, 50)
    ]
    assert pool.media_of(padded[0]) == pool.media_of(padded[1])
    assert pool.without_values(padded[1])["input_features"].numel() == 0 and padded[1]["input_features"].numel()


def test_equal_tokens_share_only_with_equal_media():
    rows = [row(range(20), [30, 31], media) for media in "aba"]
    assert sorted(Packing(rows).leaders) == [0, 1]


def test_a_scored_earlier_turn_keeps_later_media_in_the_prompt():
    assert Row.of([1, 2, 3, 99, 4, 5], [-100, 2, -100, -100, -100, 5], None, {99}).prompt == 4


@pytest.mark.parametrize(("prompt", "rows", "packs"), [(50, 4, True), (2, 4, False), (50, 1, False)])
def test_a_batch_is_packed_only_where_that_saves_work(prompt, rows, packs):
    batch = [row(range(prompt), [7] * 40)] * rows
    assert bool(Packing.if_worthwhile(batch, rows * (prompt + 40))) == packs


tokens = st.lists(st.integers(0, 1), min_size=1, max_size=3)


@given(st.lists(st.tuples(tokens, st.lists(st.integers(2, 50), min_size=1, max_size=5)), min_size=1, max_size=8))
def test_each_target_is_predicted_from_the_token_before_it(pairs):
    rows = [row(*pair) for pair in pairs]
    packing = Packing(rows)
    plan = packing.lay_out([torch.arange(len(rows[index].ids)).expand(3, -1) for index in packing.leaders], {})
    inputs, predictors = plan.inputs, plan.predictors
    assert plan.tokens == packing.tokens
    assert len(packing.leaders) == len({tuple(prompt) for prompt, _ in pairs})
    mask = torch.tensor([[at in one.scored for at in range(9)] for one in rows])
    ids = torch.tensor([[*one.ids, *[0] * (9 - len(one.ids))] for one in rows])
    assert torch.equal(plan.targets, ids[mask])
    assert torch.equal(inputs["input_ids"][0, predictors], ids.roll(1, 1)[mask])
    assert torch.equal(inputs["position_ids"][0, 0, predictors], mask.nonzero()[:, 1] - 1)


@given(st.lists(st.lists(st.integers(1, 900), min_size=4, max_size=4), min_size=1, max_size=3))
def test_a_long_completion_does_not_widen_much_shorter_ones(groups):
    rows = [row([group] * 3, [7] * length) for group, lengths in enumerate(groups) for length in lengths]
    packing = Packing(rows)
    (block,) = packing.lay_out([torch.arange(903)] * len(groups), {}).blocks
    widths = [max(rank) - 1 for rank in zip(*map(sorted, groups), strict=True)]
    assert sum(len(bucket.filled) for bucket in block.buckets) == packing.tokens - 3 * len(groups)
    assert sum(len(bucket.spread) for bucket in block.buckets) <= 2 * sum(widths) * len(groups) + 1024


@given(st.integers(1, 20), st.integers(2, 20))
def test_prompt_passes_agree_with_a_count(size, group):
    pieces = {(sample // size, sample // group) for sample in range(size * group)}
    assert prompt_passes(size, group) == pytest.approx(len(pieces) / size)


def test_advice_names_a_layout_with_the_same_samples():
    assert "4 times. On 4 of the 16 ranks, gradient_accumulation_steps 8 computes it once" in advice(1, 2, 8, 16)
    assert "with more samples a step" in advice(1, 1, 8)
    assert advice(1, 8, 8, 4) is None and advice(4, 1, 8, 2) is None and advice(16, 1, 8) is None


@pytest.mark.parametrize(
    ("prompt", "rows", "cached"),
    [([1] * 50, 1, True), ([1] * 50, 8, False), ([1] * 3, 1, False), ([1] * 49 + [99], 2, False)],
    ids=["part of a group", "a whole group", "a short prompt", "media at its end"],
)
def test_a_prompt_is_cached_where_other_micro_batches_gain_by_it(prompt, rows, cached):
    packing = Packing.if_worthwhile([row(prompt, [7] * 40)] * rows, rows * (len(prompt) + 40), group_size=8)
    plan = packing and packing.lay_out([torch.arange(len(prompt) + 40)], {})
    assert bool(plan and plan.prompt) == cached
