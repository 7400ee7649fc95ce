"""Routing replay ends a run in which it cannot do what it promises."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from swift_omni_grpo.errors import ConfigError
from tests.support.doctor import diagnose, pretend_installed, write_recipe


def test_a_kernel_that_records_no_routing_is_named():
    from swift_omni_grpo.backends.routed_experts import RoutedExperts
    from swift_omni_grpo.records import OmniSample, Turn

    def routes(experts):
        sample = OmniSample(messages=[], vllm_turns=(Turn([5], [6], [], np.array([[experts]])),))
        sample.encoded = {"input_ids": [5, 6], "labels": [-100, 6]}
        return RoutedExperts([0]).padded([sample], torch.tensor([[-100, 6]]))

    assert routes([3, 1])[0, 0].tolist() == [[3, 1]]
    with pytest.raises(ConfigError, match="one expert twice"):
        routes([0, 0])


def test_it_is_not_dropped_along_with_the_chunked_log_probs():
    from swift_omni_grpo.backends.transformers.passes import Passes
    from swift_omni_grpo.compute.optimizations import Optimizations

    def check(replays, names, cause):
        Passes._require_replayable(SimpleNamespace(_replays=replays), Optimizations().without(names, cause))

    check(False, ("logits",), "a teacher")
    check(True, ("prefix",), "a router loss")
    with pytest.raises(ConfigError, match="does not work with a teacher"):
        check(True, ("logits",), "a teacher")


def test_a_vllm_that_reports_experts_in_another_form_is_refused(miniature, videos, tmp_path, monkeypatch):
    family, env = "qwen3_omni_moe", {"OMNI_GRPO_ROUTING_REPLAY": True}
    pretend_installed(monkeypatch, tmp_path, "vllm", "0.30.0")
    found = diagnose(write_recipe(tmp_path, miniature(family), family, videos, env), rows=1).findings
    assert any("vLLM 0.29 to 0.31" in finding.message for finding in found)
