"""Routing replay ends a run in which it cannot do what it promises."""

import numpy as np
import pytest
import torch

from swift_omni_grpo.errors import ConfigError


def test_a_kernel_that_records_no_routing_is_named():
    from swift_omni_grpo.backends.transformers.routes import Routes
    from swift_omni_grpo.records import OmniSample, Turn

    def routes(experts):
        sample = OmniSample(messages=[], vllm_turns=(Turn([5], [6], [], np.array([[experts]])),))
        sample.encoded = {"input_ids": [5, 6], "labels": [-100, 6]}
        return Routes([0]).padded([sample], torch.tensor([[-100, 6]]))

    assert routes([3, 1])[0, 0].tolist() == [[3, 1]]
    with pytest.raises(ConfigError, match="one expert twice"):
        routes([0, 0])


def test_it_is_not_dropped_along_with_the_sliced_head(monkeypatch):
    from swift_omni_grpo.backends.transformers.optimizations import Optimizations

    allowed = Optimizations(prefix=True, logits=True)
    assert not allowed.without(("logits",), "a teacher").logits
    monkeypatch.setenv("OMNI_GRPO_ROUTING_REPLAY", "true")
    assert not allowed.without(("prefix",), "a router loss").prefix
    with pytest.raises(ConfigError, match="does not work with a teacher"):
        allowed.without(("logits",), "a teacher")
