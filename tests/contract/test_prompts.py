"""What vLLM is given, against transformers' own processor and model."""

from copy import copy
from types import SimpleNamespace

import pytest
import torch

from swift_omni_grpo.rollout.engine_input import PROMPT, encoder_demand
from tests.support.stock_probe import position_errors


@pytest.fixture(scope="session")
def loaded(configured, family):
    """A template with its model."""
    args = configured(family)
    model, processor = args.get_model_processor(device_map="cpu")
    template = args.get_template(processor)
    template.model = model
    return template


def for_vllm(template, row):
    template.set_mode("vllm")
    return template.encode(dict(row), return_template_inputs=True)


@pytest.mark.parametrize("with_audio", [True, False])
def test_vllm_gets_the_tokens_of_transformers_processor(template, kinds, with_audio):
    template = copy(template)
    template.use_audio_in_video = with_audio
    p = template.processor
    marks = {
        "<image>": p.vision_bos_token + p.image_token + p.vision_eos_token,
        "<video>": p.vision_bos_token + p.video_token + p.vision_eos_token,
        "<audio>": p.audio_bos_token + p.audio_token + p.audio_eos_token,
    }
    for kind, row in kinds.items():
        encoded = for_vllm(template, row)
        read, text = encoded["template_inputs"], row["messages"][0]["content"]
        rates = set(read.mm_processor_kwargs.get("fps", [2.0]))
        if len(rates) > 1:
            continue  # the processor takes one rate for all videos
        for tag, mark in marks.items():
            text = text.replace(tag, mark)
        media = {"images": read.images or None, "videos": read.videos or None, "audio": read.audios or None}
        (reference,) = p(text=text, **media, fps=rates.pop(), do_resize=False, use_audio_in_video=with_audio)[
            "input_ids"
        ]
        assert p.tokenizer.decode(reference) in p.tokenizer.decode(encoded[PROMPT]["prompt_token_ids"]), kind


@pytest.mark.parametrize("with_audio", [True, False])
def test_vllm_has_the_trainers_positions(loaded, kinds, with_audio):
    template = copy(loaded)
    template.use_audio_in_video = with_audio
    assert {kind: position_errors(template, row) for kind, row in kinds.items()} == dict.fromkeys(kinds, 0)


@pytest.mark.parametrize("kind", ["video at an odd rate", "short, large video", "audio under a second"])
def test_generate_samples_from_the_distribution_that_training_scores(loaded, kinds, kind):
    """Training sees the row in a batch with a longer audio clip; generation sees it alone."""
    from swift import InferRequest, RequestConfig, TransformersEngine
    from swift.rlhf_trainers.utils import replace_assistant_response_with_ids

    row = {key: value for key, value in kinds[kind].items() if key != "solution"}
    engine = TransformersEngine(loaded.model, template=copy(loaded))
    config = RequestConfig(max_tokens=3, temperature=0, logprobs=True, return_details=True)
    (choice,) = engine.infer([InferRequest(**row)], config, use_tqdm=False)[0].choices

    template = copy(loaded)
    template.set_mode("train")
    answer = [{"role": "assistant", "content": ""}]
    rows = [
        r | {"messages": replace_assistant_response_with_ids(r["messages"] + [dict(answer[0])], choice.token_ids)}
        for r in (row, kinds["audio"])
    ]
    batch = template.data_collator([template.encode(r) for r in rows])
    places = (batch.pop("labels")[0] != -100).nonzero()[: len(choice.token_ids), 0]
    with torch.no_grad():
        inputs = batch | template._post_encode(loaded.model, batch)
        if "inputs_embeds" in inputs:
            inputs = {key: inputs[key] for key in ("inputs_embeds", "attention_mask", "position_ids")}
        logits = loaded.model.thinker(**inputs).logits[0, places - 1]
    scored = logits.log_softmax(-1)[range(len(places)), choice.token_ids]
    assert scored.tolist() == pytest.approx([token["logprob"] for token in choice.logprobs["content"]], abs=1e-5)


def test_pixels_travel_as_bytes_and_reach_the_tower_as_the_processors_floats(template, kinds):
    from vllm.multimodal.utils import group_and_batch_mm_items

    encoded = for_vllm(template, kinds["all three"])
    read, items = encoded["template_inputs"], encoded[PROMPT]["mm_kwargs"]
    stock = template.processor(text="", images=read.images, videos=read.videos, do_resize=False, return_tensors="pt")
    template.set_mode("transformers")
    trained = template.encode(dict(kinds["all three"]))
    for modality, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        ((_, batch),) = group_and_batch_mm_items(items[modality])
        assert items[modality][0][name].data.dtype == torch.uint8
        assert torch.equal(batch[name], stock[name]) and torch.equal(trained[name], stock[name])


def test_two_videos_share_the_cache_entry_of_their_audio_and_no_other(template, kinds):
    hashes = for_vllm(template, kinds["one sound in two videos"])[PROMPT]["mm_hashes"]
    assert len(set(hashes["audio"])) == 1 and len(set(hashes["video"])) == 2


def test_a_video_that_fits_the_encoder_cache_only_without_its_audio_is_not_admitted(template, kinds):
    """vLLM would accept it, and never schedule it."""
    from swift_omni_grpo import Settings
    from swift_omni_grpo.rollout.generation import Generation

    encoded = for_vllm(template, kinds["video"])
    sizes = [ranges[0].get_num_embeds() for ranges in encoded[PROMPT]["mm_placeholders"].values()]
    assert encoder_demand(encoded) == sum(sizes)

    def admission(cache):
        limits = SimpleNamespace(get_limit_per_prompt=lambda modality: 9)
        config = SimpleNamespace(max_model_len=2048, get_multimodal_config=lambda: limits)
        core = SimpleNamespace(model_config=config, input_processor=SimpleNamespace(mm_encoder_cache_size=cache))
        return Generation(SimpleNamespace(engine=core, max_tokens_offset=0), Settings(), print)._admission(encoded)

    assert admission(sum(sizes)) is None
    assert "max_num_batched_tokens" in admission(max(sizes)).reason
