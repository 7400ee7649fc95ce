import itertools
import unittest
from unittest import mock

import torch
import transformers

from swift_omni_grpo.backends.runner import Runner
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import UNSCORED
from swift_omni_grpo.compute.sharing import Sharing
from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.models import spec_named
from tests.support.decoders import TEXT
from tests.support.thinkers import DEVICE, DTYPE

# A prompt's length, and its completions'. One prompt is shorter than the convolution, and one longer than a chunk.
GROUPS = [(70, [7, 1, 4]), (2, [3, 3]), (9, [5, 2]), (9, [1, 6])]


def decoder(dtype=torch.float32):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1, "head_dim": 64}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    kinds = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
    options = TEXT | sizes | kinds | {"vocab_size": 64, "linear_num_value_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**options, rope_parameters=rope))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)  # a long memory, so that the state matters
    return model.to(DEVICE, dtype).train()


def rows():
    generator, found = torch.Generator().manual_seed(0), []
    for prompt_length, lengths in GROUPS:
        prompt = torch.randint(64, (prompt_length,), generator=generator).tolist()
        for length in lengths:
            own = torch.randint(64, (length,), generator=generator).tolist()
            found.append(Row.of(prompt + own, [UNSCORED] * prompt_length + own, None, ()))
    return found


def row_by_row(model):
    for row in rows():
        ids = torch.tensor([row.ids], device=DEVICE)
        logits = model(input_ids=ids, use_cache=False).logits[0, row.prompt - 1 : -1]
        yield logits.float().log_softmax(1).gather(1, ids[0, row.prompt :, None])[:, 0]


def plan_of(some, **options):
    packing = Packing(some, DEVICE, **options)
    return packing.lay_out([torch.arange(len(some[index].ids)) for index in packing.leaders], {})


def score(model, plan):
    return Runner(model, spec_named("qwen3_5"), Head()).score(model, plan).logps


def packed(model):
    yield score(model, plan_of(rows()))


def accumulated(model):
    sharing, plans = Sharing(), [plan_of([row], cached=True) for row in rows()]
    for index, plan in enumerate(plans):
        yield sharing.in_training(plan, plans[index + 1 :], lambda own, _: score(model, own))


def results(model, way):
    model.zero_grad()
    logps = torch.zeros(0, device=DEVICE)
    for part in way(model):
        (part * (len(logps) + torch.arange(len(part), device=DEVICE)).cos()).sum().backward()
        logps = torch.cat([logps, part.detach()])
    return logps, torch.cat([weight.grad.flatten().float() for weight in model.parameters()])


def errors(found, truth):
    return (found[0] - truth[0]).abs().max().item(), ((found[1] - truth[1]).norm() / truth[1].norm()).item()


class SharedRecurrence(unittest.TestCase):
    def test_log_probs_and_gradients_equal_those_row_by_row(self):
        truth, limits = results(decoder(), row_by_row), (1e-5, 1e-4)
        if torch.float32 != DTYPE:
            limits = [3 * error for error in errors(results(decoder(DTYPE), row_by_row), truth)]
        for way, reentrant in itertools.product((packed, accumulated), (None, False, True)):
            with self.subTest(way.__name__, reentrant=reentrant):
                model = decoder(DTYPE)
                if reentrant is not None:
                    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
                for error, limit in zip(errors(results(model, way), truth), limits, strict=True):
                    self.assertLessEqual(error, limit)
        self.assertLessEqual(errors(results(model, row_by_row), truth)[0], limits[0], "other calls stay as they were")

    def test_a_layer_that_mixes_by_other_kernels_is_refused(self):
        model = decoder(DTYPE)
        replaced = mock.patch.object(
            model.model.layers[0].linear_attn, "forward", lambda hidden_states, **_: hidden_states
        )
        with replaced, self.assertRaisesRegex(UpstreamError, "OMNI_GRPO_SHARED_PREFIX=false"):
            score(model, plan_of(rows()))
