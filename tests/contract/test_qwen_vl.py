"""The media engine and vLLM's inputs for the Qwen-VL families, against ms-swift's and vLLM's own code."""

from copy import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import reading
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.rollout.engine_input import PROMPT, check_media_limits
from swift_omni_grpo.utils.upstream import resolve
from tests.support import media
from tests.support.decoders import build_vl
from tests.support.runs import PLUGIN

SERVED = {
    "qwen2_5_vl": "qwen2_5_vl:Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "qwen3_vl:Qwen3VLForConditionalGeneration",
}


@pytest.fixture(scope="module", params=SERVED)
def loaded(request, tmp_path_factory):
    """A template with its model."""
    from swift.arguments import RolloutArguments

    family = request.param
    folder = build_vl(tmp_path_factory.mktemp(family), family)
    args = RolloutArguments(
        model=str(folder), model_type=family, template=family, torch_dtype="float32", external_plugins=[PLUGIN]
    )
    model, processor = args.get_model_processor(device_map="cpu")
    template = args.get_template(processor)
    template.model = model
    return template


@pytest.fixture(scope="module")
def rows(kinds, tmp_path_factory):
    return media.seen_kinds(kinds, tmp_path_factory.mktemp("frames"))


def encode(template, row, mode="transformers"):
    template = copy(template)
    template.set_mode(mode)
    return template.encode(dict(row))


def test_tokens_and_pixels_are_stocks_with_its_timestamps(loaded, rows):
    for kind, row in rows.items():
        ours = encode(loaded, row)
        with (
            mock.patch.object(type(spec_of(loaded)), "reads_media", False),
            mock.patch("qwen_vl_utils.vision_process.get_video_reader_backend", lambda: "decord"),
        ):
            stock = encode(loaded, row)
        assert ours.keys() == stock.keys() and ours["input_ids"] == stock["input_ids"], kind
        assert ours.get("second_per_grid_ts") == pytest.approx(stock.get("second_per_grid_ts")), kind
        for name in ours.keys() & {"pixel_values", "pixel_values_videos"}:
            assert torch.equal(ours[name], stock[name]), kind


def test_vllm_has_the_trainers_tokens_and_positions(loaded, rows):
    cls = resolve(f"vllm.model_executor.models.{SERVED[loaded.model_meta.model_type]}")
    model = cls.__new__(cls)
    torch.nn.Module.__init__(model)
    model.config = loaded.config
    for kind, row in rows.items():
        prompt, trained = encode(loaded, row, "vllm")[PROMPT], encode(loaded, row)
        tokens = prompt["prompt_token_ids"]
        features = [
            SimpleNamespace(modality=modality, data=item, mm_position=span)
            for modality, ranges in prompt.get("mm_placeholders", {}).items()
            for span, item in zip(ranges, prompt["mm_kwargs"][modality], strict=True)
        ]
        for feature in features:
            grid = feature.data[f"{feature.modality}_grid_thw"].data
            assert feature.mm_position.get_num_embeds() == grid.prod() // 4, kind
        positions, offset = model.get_mrope_input_positions(tokens, features)
        assert tokens == trained["input_ids"], kind
        expected = loaded.data_collator([trained])["position_ids"][-3:, 0]
        assert torch.equal(positions, expected) and len(tokens) + offset == expected[0, -1] + 1, kind


def test_without_vllm_a_completion_is_sampled_at_the_positions_that_it_is_trained_at(loaded, tmp_path):
    """A long video's times run past the positions of the text after it."""
    from swift.infer_engine import RequestConfig, TransformersEngine

    rows = [media.row("<video>?", videos=[media.clip(tmp_path / "long.mp4", seconds=60, fps=1)]), media.row("Short?")]
    seen, engine = [], TransformersEngine(loaded.model, template=copy(loaded), max_batch_size=0)
    config = RequestConfig(max_tokens=3, temperature=100.0, top_k=200, top_p=1, seed=0, return_details=True)
    rotary = spec_of(loaded).language_model(loaded.model).rotary_emb
    with rotary.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1][-3:])):
        outputs = engine.infer([dict(row) for row in rows], config)
    for index, (row, output) in enumerate(zip(rows, outputs, strict=True)):
        answer = {"role": "assistant", "content": output.choices[0].token_ids}
        template = copy(loaded)
        template.mode, template.model = "train", loaded.model
        trained = template.data_collator([template.encode(row | {"messages": [*row["messages"], answer]})])
        prompt = output.usage.prompt_tokens
        sampled = torch.cat(seen, -1)[:, index, -(prompt + 2) :]
        assert len(seen) == 3 and torch.equal(sampled, trained["position_ids"][:, 0, : prompt + 2])
        runs_past = sampled.max() > sampled[:, -1].max()
        assert runs_past == ((index, loaded.model_meta.model_type) == (0, "qwen2_5_vl"))


@pytest.mark.parametrize("kind", ["video", "image"])
def test_a_group_shares_one_decode_and_one_processor_pass(loaded, kind, tmp_path):
    path = (
        media.clip(tmp_path / "new.mp4", seed=78) if kind == "video" else media.picture(tmp_path / "a.png", 64, 64, 9)
    )
    part = getattr(loaded.processor, f"{kind}_processor")
    reading.engine().take_counts()
    with mock.patch.object(part, "preprocess", wraps=part.preprocess) as passes:
        for _ in range(8):
            encode(loaded, media.row(f"<{kind}>?", **{f"{kind}s": [path]}))
    assert passes.call_count == 1 and reading.engine().take_counts() == {"decodes": 1}


def test_a_bad_file_is_named(loaded, tmp_path):
    truncated = media.bad_videos(tmp_path)[0]
    with pytest.raises(MediaError, match=r"truncated\.mp4"):
        encode(loaded, media.row("<video>?", videos=[truncated]))


def test_a_video_that_vllm_would_prune_is_refused(loaded, rows):
    from vllm.config import MultiModalConfig

    config = SimpleNamespace(get_multimodal_config=lambda: MultiModalConfig(video_pruning_rate=0.5))
    engine = SimpleNamespace(engine=SimpleNamespace(model_config=config))
    check_media_limits(engine, encode(loaded, rows["image"], "vllm"))
    with pytest.raises(ValueError, match="Remove video_pruning_rate"):
        check_media_limits(engine, encode(loaded, rows["video"], "vllm"))
