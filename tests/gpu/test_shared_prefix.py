import itertools
import unittest

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from swift_omni_grpo.compute.clips import ClipPool
from tests.support.thinkers import (
    DTYPE,
    QWEN2_5,
    QWEN3,
    Accumulated,
    Shared,
    Stock,
    answered,
    build_thinker,
    continued,
    gradients,
    prompt,
    towers_of,
)

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def mixed_batch(thinker):
    """Two groups with equal tokens but other pixels, a lone row, one-token completions, and a group split in two."""
    first, second = (prompt(thinker, frames=3, sound=100, seed=seed) for seed in (0, 1))
    groups = [
        (first, [7, 3]),
        (second, [2, 9, 4]),
        (prompt(thinker, text=9), [5]),
        (prompt(thinker, sound=200), [1, 1]),
    ]
    return [sample for seed, group in enumerate([*groups, (first, [6])]) for sample in answered(*group, seed)]


def long_tails(thinker):
    """Two groups of one block, each with a completion so long that it gets a bucket of its own."""
    lengths = [[3, 200, 9, 1], [7, 2, 5, 150]]
    return [one for seed in (0, 1) for one in answered(prompt(thinker, frames=2, seed=seed), lengths[seed], seed)]


def later_media(thinker):
    """A group in which one completion fetches nothing, two the same video, and one a sound and another video."""
    first, second, third, fourth = answered(prompt(thinker, frames=3, sound=100), [30, 3, 5, 2])
    video, other = (prompt(thinker, frames=frames, seed=frames) for frames in (2, 4))
    fourth = continued(fourth, prompt(thinker, sound=100, seed=9), 2)
    return [continued(second, video, 4), first, continued(fourth, other, 3), continued(third, video, 1)]


def distance(found, truth):
    """The largest error of a log-prob, and the relative error of all gradients as one vector."""
    assert found[1].keys() == truth[1].keys()
    ours, theirs = (torch.cat([side[1][name].flatten() for name in truth[1]]) for side in (found, truth))
    return (found[0] - truth[0]).abs().max().item(), ((ours - theirs).norm() / theirs.norm()).item()


class SharedPrefix(unittest.TestCase):
    def test_log_probs_and_gradients_equal_stock_through_fused_kernels(self):
        tunings, buckets = ({"towers": True}, {"lora": True}), {mixed_batch: 2, long_tails: 2, later_media: 1}
        for family, tuning, samples in itertools.product((QWEN3, QWEN2_5), tunings, buckets):
            with self.subTest(family=family, samples=samples.__name__, **tuning):
                thinker = build_thinker(family, dtype=torch.float32, num_key_value_heads=1, **tuning)
                truth = gradients(thinker, Stock(thinker, samples(thinker)))
                limits = (1e-5, 1e-4)
                if torch.float32 != DTYPE:  # then no further from fp32 than stock is, give or take rounding
                    stock = gradients(thinker.to(DTYPE), Stock(thinker, samples(thinker)))
                    limits = [2 * error for error in distance(stock, truth)]
                batch = Shared(thinker, samples(thinker), towers_of(thinker))
                self.assertEqual(len(batch.packing.leaders), {mixed_batch: 4, long_tails: 2, later_media: 1}[samples])
                self.assertEqual(sum(len(block.buckets) for block in batch.plan.blocks), buckets[samples])
                with sdpa_kernel(FUSED):
                    errors = distance(gradients(thinker, batch), truth)
                for error, limit in zip(errors, limits, strict=True):
                    self.assertLessEqual(error, limit)

    def test_a_run_that_asks_for_other_attention_shares_too_and_keeps_its_choice(self):
        thinker = build_thinker(QWEN3, attention="eager")
        samples = answered(prompt(thinker, text=40), [3, 5])
        before = Stock(thinker, samples).log_probs()
        for name in ("flash_attention_2", "eager"):
            thinker.model.config._attn_implementation_internal = name
            shared = Shared(thinker, samples, towers_of(thinker)).log_probs()
            torch.testing.assert_close(shared, before)
        self.assertTrue(torch.equal(Stock(thinker, samples).log_probs(), before))


class AcrossMicroBatches(unittest.TestCase):
    def groups(self, thinker):
        first, second = (prompt(thinker, frames=3, sound=100, seed=seed) for seed in (0, 1))
        groups = [(first, [7, 3, 1, 5]), (second, [2, 9]), (prompt(thinker, text=9), [5, 1, 1, 4, 2, 6])]
        return later_media(thinker) + [sample for seed, group in enumerate(groups) for sample in answered(*group, seed)]

    def test_log_probs_and_gradients_equal_stock(self):
        tunings, checkpointing = ({"towers": True}, {"lora": True}), (None, False, True)
        for family, tuning, reentrant, size in itertools.product((QWEN3, QWEN2_5), tunings, checkpointing, (1, 2)):
            with self.subTest(family=family, reentrant=reentrant, size=size, **tuning):
                thinker = build_thinker(family, dtype=torch.float32, num_key_value_heads=1, **tuning)
                if reentrant is None:
                    thinker.model.gradient_checkpointing_disable()
                else:
                    thinker.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
                truth, limits = gradients(thinker, Stock(thinker, self.groups(thinker))), (1e-5, 1e-4)
                if torch.float32 != DTYPE:
                    stock = gradients(thinker.to(DTYPE), Stock(thinker, self.groups(thinker)))
                    limits = [3 * error for error in distance(stock, truth)]  # its gradients also add up in bf16
                batches = Accumulated(thinker, self.groups(thinker), towers_of(thinker), size)
                with sdpa_kernel(FUSED):
                    errors = distance(gradients(thinker, batches), truth)
                    with torch.no_grad():
                        scored = torch.cat(list(batches.each()))
                self.assertLessEqual(max(errors[0], (scored - truth[0]).abs().max().item()), limits[0])
                self.assertLessEqual(errors[1], limits[1])

    def test_with_dropout_the_gradient_is_that_of_the_passes_that_ran(self):
        """The loss under one seed, moved a little along the gradient, changes by the gradient's norm."""
        for reentrant, mode in itertools.product((False, True), ("once", "sharded")):
            with self.subTest(reentrant=reentrant, mode=mode):
                self.check_dropout(reentrant, mode)

    def test_a_prompt_runs_forward_once_and_is_recomputed_once(self):
        for reentrant in (False, True):
            thinker, lengths = build_thinker(QWEN3, lora=True), []
            thinker.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            batches = Accumulated(thinker, answered(prompt(thinker, text=30), [2, 2, 2]), towers_of(thinker))
            mlp = thinker.model.layers[0].mlp
            with mlp.register_forward_pre_hook(lambda _, given, seen=lengths: seen.append(given[0].shape[1])):
                gradients(thinker, batches)
            self.assertEqual([length > 20 for length in lengths], [True, *[False] * 4, True])

    def test_every_way_of_sharing_across_micro_batches_gives_the_same_gradient(self):
        thinker = build_thinker(QWEN3, dtype=torch.float32, lora=True)
        samples = answered(prompt(thinker, text=30), [2, 3, 4, 2])
        truth = gradients(thinker, Stock(thinker, samples))
        for mode in ("once", "sharded", "pipeline"):
            with self.subTest(mode=mode):
                found = gradients(thinker, Accumulated(thinker, samples, towers_of(thinker), mode=mode))
                self.assertLessEqual(max(distance(found, truth)), 1e-4)

    def check_dropout(self, reentrant, mode):
        thinker = build_thinker(QWEN2_5, dtype=torch.float32, lora=True)
        thinker.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for module in thinker.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = torch.nn.Dropout(0.5)
        batches = Accumulated(thinker, answered(prompt(thinker, text=30), [2, 3, 2]), towers_of(thinker), mode=mode)

        def loss_and_gradients():
            torch.manual_seed(0)
            logps, found = gradients(thinker, batches)
            return (logps.double() * torch.arange(len(logps), device=logps.device).cos()).sum().item(), found

        found, step, losses = loss_and_gradients()[1], 3e-3, []
        norm = torch.cat([gradient.flatten() for gradient in found.values()]).norm().item()
        for move in (step, -2 * step):
            for name, gradient in found.items():
                thinker.get_parameter(name).data += move * gradient / norm
            losses.append(loss_and_gradients()[0])
        self.assertAlmostEqual((losses[0] - losses[1]) / (2 * step) / norm, 1, delta=0.01)


class TowerReuse(unittest.TestCase):
    def runs(self, thinker, passes=3, **options):
        """Clips run, and calls of the vision tower, over two micro-batches that split one group."""
        towers, pool, calls = towers_of(thinker, **options), ClipPool(), []
        halves = [answered(prompt(thinker, frames=2, sound=100), [2, 3], seed) for seed in (0, 1)]
        batches = [Shared(thinker, half, towers, pool) for half in halves]
        with thinker.visual.patch_embed.register_forward_hook(lambda *_: calls.append(1)), torch.no_grad():
            for batch in batches * passes:
                batch.log_probs()
        return [tower.clips_run for tower in towers], len(calls)

    def test_a_frozen_tower_runs_once_for_all_batches_and_passes(self):
        for family in (QWEN3, QWEN2_5):
            self.assertEqual(self.runs(build_thinker(family)), ([1, 1], 1))

    def test_a_clip_that_several_completions_fetch_runs_once(self):
        towers = towers_of(thinker := build_thinker(QWEN3))
        gradients(thinker, Accumulated(thinker, later_media(thinker), towers))
        self.assertEqual([tower.clips_run for tower in towers], [3, 2])

    def test_a_sharded_tower_is_called_in_every_pass_all_the_same(self):
        for family in (QWEN3, QWEN2_5):
            self.assertEqual(self.runs(build_thinker(family), sharded=True), ([1, 1], 6))

    def test_one_trained_parameter_a_frozen_adapter_or_dropout_ends_the_reuse(self):
        import peft

        def adapt(thinker):
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["qkv"]), thinker)
            thinker.requires_grad_(False)

        changes = {
            "parameter": (lambda thinker: thinker.visual.merger.requires_grad_(True), [6, 1]),
            "adapter": (adapt, [6, 1]),
            "dropout": (lambda thinker: setattr(thinker.audio_tower.layers[0], "dropout", 0.1), [1, 6]),
        }
        for name, (change, expected) in changes.items():
            with self.subTest(name):
                change(thinker := build_thinker(QWEN3))
                self.assertEqual(self.runs(thinker)[0], expected)
