import itertools
import unittest
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from swift_omni_grpo.compute.head import SUPPRESSED_LOGIT, Head
from tests.support.thinkers import DEVICE, DTYPE

VOCABULARY, SUPPRESSED, TEMPERATURE = 1000, [5, 128, 999], 0.7


class Adapted(torch.nn.Linear):
    """Stands for any head that is no plain linear layer."""


def results(layer, hidden, score):
    layer.zero_grad()
    hidden = hidden.detach().requires_grad_()
    logps, entropies = score(hidden)
    (logps * torch.arange(len(logps), device=DEVICE).cos()).sum().backward()
    return [value.float() for value in (logps, entropies, hidden.grad, *(p.grad.clone() for p in layer.parameters()))]


class ChunkedLogProbs(unittest.TestCase):
    def test_it_equals_whole_logits(self):
        for kind, bias in itertools.product((torch.nn.Linear, Adapted), (False, True)):
            with self.subTest(kind=kind.__name__, bias=bias):
                self.compare(kind(32, VOCABULARY, bias=bias).to(DEVICE, DTYPE))

    @mock.patch("swift_omni_grpo.compute.head._LOGITS", 1)
    def compare(self, layer):
        torch.manual_seed(0)
        hidden = (4 * torch.randn(2, 9, 32)).to(DEVICE, DTYPE)
        predictors = torch.tensor([0, 3, 3, 8, 9, 17], device=DEVICE)
        targets = torch.tensor([0, 127, 129, 998, 256, 640], device=DEVICE)
        probed, head = predictors.new_tensor([1, 5]), Head(TEMPERATURE, SUPPRESSED)

        def logits_of(hidden):
            return layer(hidden.flatten(0, 1)[predictors]).index_fill(
                1, targets.new_tensor(SUPPRESSED), SUPPRESSED_LOGIT
            )

        def whole(hidden):
            logps = (logits_of(hidden).float() / TEMPERATURE).log_softmax(1)
            return logps.gather(1, targets[:, None])[:, 0], -(logps.exp() * logps).sum(1)

        def chunked(hidden):
            selected = hidden.flatten(0, 1)[predictors]
            torch.testing.assert_close(head.logits(layer, selected[probed]), logits_of(hidden)[probed])
            return head.log_probs(layer, layer.forward, selected, targets, entropy=True)

        limit = 1e-5 if torch.float32 == DTYPE else 2e-2
        for ours, theirs in zip(results(layer, hidden, chunked), results(layer, hidden, whole), strict=True):
            self.assertLessEqual(((ours - theirs).norm() / theirs.norm()).item(), limit)

    def test_its_largest_tensor_does_not_grow_with_the_tokens(self):
        layer, largest = torch.nn.Linear(8, 150_000, bias=False).to(DEVICE, DTYPE).requires_grad_(False), []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                largest[-1] = max(largest[-1], result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        for tokens in (512, 2048):
            largest.append(0)
            hidden, places = torch.ones(tokens, 8).to(DEVICE, DTYPE).requires_grad_(), torch.arange(tokens).to(DEVICE)
            with Watch():
                Head().log_probs(layer, layer.forward, hidden, places, entropy=True)[0].sum().backward()
        self.assertTrue(largest[1] <= largest[0] < 512 * 150_000)
