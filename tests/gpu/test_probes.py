import unittest

import torch

from swift_omni_grpo.backends.transformers import probes
from swift_omni_grpo.compute.attention import other_attention
from swift_omni_grpo.models import ModelSpec
from tests.support.decoders import text_model
from tests.support.thinkers import DEVICE, DTYPE

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# By class: its options, whether it alters its logits, and a word of why it shares no prefix.
DECODERS = [
    ("Llama", {}, False, None),
    ("Qwen2", {}, False, None),
    ("Qwen3Moe", EXPERTS, False, None),
    ("Mistral", {"sliding_window": None}, False, None),
    ("Mistral", {"sliding_window": 4096}, False, None),
    ("Mistral", {"sliding_window": 3}, False, None),
    ("Qwen3", {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1}, False, None),
    ("Llama", {"sliding_window": 3}, False, "sliding"),
    ("Gemma2", {}, True, "more than a softmax"),
    ("Granite", {"logits_scaling": 8}, True, None),
    ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, False, "RoPE"),
    ("Lfm2", {"layer_types": ["conv", "full_attention"]}, False, "recurrent"),
    ("GPTNeoX", {}, False, "interface"),
]


class Probes(unittest.TestCase):
    def test_what_each_decoder_may_use(self):
        spec, inputs = ModelSpec(), {"input_ids": torch.tensor([[1, 2]], device=DEVICE)}
        for stem, options, alters, obstacle in DECODERS:
            with self.subTest(stem, **options):
                model = text_model(stem, **options).to(DEVICE, DTYPE).eval()
                self.assertEqual(probes.changes_its_logits(model, spec, inputs), alters)
                if obstacle:
                    self.assertIn(obstacle, other_attention(model, spec))
                else:
                    self.assertIsNone(other_attention(model, spec))
                    self.assertTrue(alters or probes.packs_alike(model, spec, DEVICE))

    def test_attention_that_a_tuner_has_replaced_is_not_shared(self):
        model = text_model("Llama")
        attention = model.model.layers[1].self_attn
        attention.forward = lambda *args, **kwargs: type(attention).forward(attention, *args, **kwargs)
        self.assertIn("interface", other_attention(model, ModelSpec()))

    def test_a_model_that_mixes_tokens_in_another_way_fails(self):
        model = text_model("Llama").to(DEVICE, DTYPE).eval()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 100 * output.cumsum(1))
        model.lm_head.weight.data *= 30
        self.assertFalse(probes.packs_alike(model, ModelSpec(), DEVICE))
