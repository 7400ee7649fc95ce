"""The built-in rewards, on what ms-swift really hands them."""

import pytest
import torch


@pytest.mark.parametrize(
    ("prefix", "generated"),
    [
        ("", "<think>A cat?</think><answer>a dog</answer>"),
        ("<think>\n", "A cat?</think><answer>a dog</answer>"),
        ("<think>\n\n</think>\n\n", "<think>A cat?</think><answer>a dog</answer>"),
    ],
)
def test_rewards_see_the_templates_prefix_and_each_rows_own_columns(template, monkeypatch, prefix, generated):
    from swift.rewards import orms
    from swift.rl_core.data import GRPOSample
    from swift.rl_core.grpo_algorithm import compute_rewards_per_func

    monkeypatch.setattr(template, "response_prefix", prefix)

    def sample(text, **columns):
        completion = template.decode_generate_ids(template.tokenizer.encode(text, add_special_tokens=False))
        turns = [
            {"role": "user", "content": "Which?\nA. a cat\nB. a dog"},
            {"role": "assistant", "content": completion},
        ]
        return GRPOSample.from_row({"messages": turns, **columns})

    cut_off = generated.partition("A cat?")[0] + "The answer is A"
    samples = [
        sample(generated, problem_type="multiple choice", solution="B"),
        sample(generated, problem_type="multiple choice", solution="A", options=["a dog", "a cat"]),
        sample(generated, problem_type="free-form", solution="a hound"),
        sample(cut_off, problem_type="multiple choice", solution="A"),
    ]
    functions = [orms[name](args=None) for name in ("omni_auto", "omni_format")]
    scores = compute_rewards_per_func(samples, functions, None, torch.device("cpu"))
    assert scores.tolist() == [[1, 1], [1, 1], [0.5, 1], [0, 0]]
