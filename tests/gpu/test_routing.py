import itertools
import unittest
from dataclasses import replace

import torch

from swift_omni_grpo.compute.routing import UNROUTED, Routers
from swift_omni_grpo.errors import ConfigError
from tests.gpu.test_shared_prefix import distance
from tests.support.thinkers import (
    DEVICE,
    QWEN2_5,
    QWEN3,
    Accumulated,
    Shared,
    Stock,
    answered,
    build_thinker,
    gradients,
    prompt,
    towers_of,
)  # fmt: skip


def routes_of(sample):
    """Experts that no router would choose, and that follow from the tokens so far, as a prompt's must."""
    first = torch.tensor(sample["input_ids"]).cumsum(0)[:, None] + torch.arange(2)
    return (torch.stack([first, first + 1], 2) % 4).to(DEVICE, torch.int16)


def replaying(batch, routers, samples):
    batch.runner = replace(batch.runner, routers=routers)
    batch.plan = replace(batch.plan, routed_experts=batch.packing.pack(list(map(routes_of, samples))))
    return batch


class Replay(unittest.TestCase):
    def test_the_experts_are_the_given_ones_and_sharing_and_checkpointing_change_nothing(self):
        for normalised, reentrant in itertools.product((True, False), (False, True)):
            with self.subTest(normalised=normalised, reentrant=reentrant):
                self.check(normalised, reentrant)

    def check(self, normalised, reentrant):
        thinker = build_thinker(QWEN3, dtype=torch.float32, norm_topk_prob=normalised)
        samples, routers = (
            answered(prompt(thinker, frames=2, sound=100), [4, 2, 3]),
            Routers(thinker.model, replays=True),
        )
        routed_experts = torch.nn.utils.rnn.pad_sequence(list(map(routes_of, samples)), True, UNROUTED)
        own, used = gradients(thinker, Stock(thinker, samples)), []
        thinker.model.gradient_checkpointing_disable()
        experts = thinker.model.layers[1].mlp.experts
        with (
            routers.following(routed_experts),
            experts.register_forward_pre_hook(lambda _, given: used.append(given[1])),
        ):
            truth = gradients(thinker, Stock(thinker, samples))
        given = routed_experts.flatten(0, 1)[:, 1]
        self.assertTrue(torch.equal(used[0][given != UNROUTED], given[given != UNROUTED].long()))
        self.assertGreater(distance(own, truth)[0], 1e-3)
        self.assertGreater(truth[1]["model.layers.0.mlp.gate.weight"].norm(), 0, "the router still learns")
        self.assertGreater(routers.take_share(), 0.5)

        thinker.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        singly = Accumulated(thinker, samples, towers_of(thinker))
        for batch, sample in zip(singly._batches, samples, strict=True):
            replaying(batch, routers, [sample])
        for batches in (replaying(Shared(thinker, samples, towers_of(thinker)), routers, samples), singly):
            logps, gradient = distance(gradients(thinker, batches), truth)
            self.assertLess(logps, 1e-5)
            self.assertLess(gradient, 1e-4)
        self.assertEqual(distance(gradients(thinker, Stock(thinker, samples)), own)[0], 0, "other passes are as ever")

    def test_what_cannot_be_replayed_is_refused(self):
        with self.assertRaisesRegex(ConfigError, "found no router"):
            Routers(build_thinker(QWEN2_5).model, replays=True)
        thinker = build_thinker(QWEN3)
        thinker.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, out: (out[0], out[1] * 2.5, out[2]))
        (sample,) = answered(prompt(thinker), [2])
        with (
            self.assertRaisesRegex(ConfigError, "softmax routers only"),
            Routers(thinker.model, replays=True).following(routes_of(sample)[None]),
        ):
            Stock(thinker, [sample]).log_probs()
