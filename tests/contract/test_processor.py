"""`_get_num_multimodal_tokens` against what the processors really produce."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from swift_omni_grpo.server.vllm_entry import ACTIVE
from tests.support.stock_probe import profile_largest_image

sides = st.integers(8, 400)
OPTIONS = st.sampled_from(
    [{}, {"min_pixels": 4096, "max_pixels": 30000}, {"size": {"shortest_edge": 9000, "longest_edge": 20000}}]
)
QUESTION = {"image_sizes": [(90, 200)], "video_sizes": [(5, 64, 64)], "audio_lengths": [20000]}


def expanded(processor, token, count, **inputs):
    """The placeholders that the real call puts in each of `count` texts."""
    ids = processor(text=[token] * count, **inputs)["input_ids"]
    return [list(row).count(processor.tokenizer.convert_tokens_to_ids(token)) for row in ids]


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=3), OPTIONS)
def test_image_counts(template, sizes, options):
    processor = template.processor
    images = [Image.new("RGB", (width, height)) for height, width in sizes]
    counts = processor._get_num_multimodal_tokens(image_sizes=sizes, **options)
    assert counts["num_image_tokens"] == expanded(
        processor, processor.image_token, len(sizes), images=images, **options
    )


@settings(max_examples=30)
@given(st.integers(1, 7), sides, sides, OPTIONS)
def test_video_counts(template, frames, height, width, options):
    processor = template.processor
    video = np.zeros((frames, height, width, 3), np.uint8)
    counts = processor._get_num_multimodal_tokens(video_sizes=[(frames, height, width)], **options)
    assert counts["num_video_tokens"] == expanded(processor, processor.video_token, 1, videos=[video], **options)


@given(st.lists(st.integers(800, 50_000) | st.integers(600_000, 700_000), min_size=1, max_size=2))
def test_audio_counts_on_both_sides_of_the_window(template, lengths):
    processor = template.processor
    audios = [np.zeros(length, np.float32) for length in lengths]
    counts = processor._get_num_multimodal_tokens(audio_lengths=lengths)
    assert counts["num_audio_tokens"] == expanded(processor, processor.audio_token, len(lengths), audio=audios)


def test_vllms_profiling_crashes_without_the_plugin_and_counts_right_with_it(template, family, stock):
    assert "Tokenizer has no attribute _get_num_multimodal_tokens" in stock[family]["profiling"]
    processor = template.processor
    size, count = profile_largest_image(processor)
    assert [count] == expanded(processor, processor.image_token, 1, images=[Image.new("RGB", tuple(size))])


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_every_proxy_answers_and_so_does_every_copy(template, duplicate):
    from vllm.tokenizers.hf import get_cached_tokenizer

    processor = template.processor
    expected = processor._get_num_multimodal_tokens(**QUESTION)
    for holder in (processor, processor.tokenizer, get_cached_tokenizer(processor.tokenizer)):
        copied = duplicate(holder)
        assert copied._get_num_multimodal_tokens(**QUESTION) == expected
        assert copied.eos_token == "<|im_end|>"


def test_a_missing_attribute_is_reported_against_the_processor(template):
    with pytest.raises(AttributeError, match=r"^'Qwen\w+Processor' object has no attribute 'nonsense'"):
        _ = template.processor.nonsense


def test_saving_a_processor_stores_nothing_of_the_plugins(template, tmp_path):
    template.processor.save_pretrained(tmp_path)
    assert not any("multimodal_tokens" in path.read_text() for path in tmp_path.glob("*.json"))


def test_vllms_own_processes_are_patched_only_when_asked():
    code = f"""
import os, transformers, vllm.plugins as plugins
for asked in (False, True):
    os.environ.update({{{ACTIVE!r}: "qwen3_omni_moe"}} if asked else {{}})
    plugins.plugins_loaded = False
    plugins.load_general_plugins()
    for cls in (transformers.Qwen2_5OmniProcessor, transformers.Qwen3OmniMoeProcessor):
        assert hasattr(cls, "_get_num_multimodal_tokens") == asked
"""
    env = {name: value for name, value in os.environ.items() if name != ACTIVE}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
