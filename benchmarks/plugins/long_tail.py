"""Makes one completion eight times as long as the others, in each group whose prompt has a "~".

It works with or without the product's plugin. The model must never end an answer by itself.
"""

from collections import Counter

from swift.infer_engine import VllmEngine

from benchmarks.overlap import GROUP, LONGEST

TILDE = 93  # in the miniature's vocabulary
asked = Counter()


def add_request(engine, inputs, params, *args, stock=VllmEngine._add_request, **kwargs):
    if params.max_tokens == LONGEST:
        asked[prompt := tuple(inputs["input_ids"])] += 1
        params.max_tokens //= 1 if TILDE in prompt and asked[prompt] % GROUP == 1 else 8
    return stock(engine, inputs, params, *args, **kwargs)


VllmEngine._add_request = add_request
