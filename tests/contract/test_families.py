"""Templates, default specs and refusals for the families that transformers' common interface reaches."""

import functools
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

from swift_omni_grpo import ModelSpec, register_spec
from swift_omni_grpo.errors import ConfigError, MediaError
from swift_omni_grpo.media import active_settings, reading
from swift_omni_grpo.media import settings as stored
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.media.reach import MediaReach
from swift_omni_grpo.models import spec_of
from tests.support import media
from tests.support.decoders import build_text
from tests.support.doctor import diagnose, write_recipe
from tests.support.families import rows_for
from tests.support.runs import PLUGIN


@pytest.fixture(scope="module")
def arguments(miniature):
    from swift.arguments import InferArguments

    def parse(built, **flags):
        flags = {"model": str(miniature(built)) if built else None, "model_type": built} | flags
        return InferArguments(torch_dtype="float32", external_plugins=[PLUGIN], **flags)

    return parse


@pytest.fixture(scope="module")
def template_of(arguments):
    return functools.cache(lambda built, **flags: arguments(built, **flags).get_template())


@pytest.mark.parametrize(
    ("built", "roles"), [("llava1_5_hf", {"image"}), ("qwen2_vl", {"image", "video", "vision_start", "vision_end"})]
)
def test_the_default_spec_is_read_from_the_config(built, roles, arguments):
    spec = spec_of(arguments(built, template="qwen2_vl" if built == "qwen2_vl" else None))
    assert type(spec) is ModelSpec and set(spec.media_roles) == roles and spec.kinds == ("image",)


def test_a_spec_must_name_its_models():
    with pytest.raises(ConfigError, match=r"Mine needs ms-swift's names"):
        register_spec(type("Mine", (ModelSpec,), {"model_types": "internvl"}))


@pytest.mark.parametrize("built", ["smolvlm", "gemma3_vision", "llava1_5_hf", "qwen2_audio"])
def test_a_group_shares_one_decode_and_one_processor_pass_and_a_bad_file_is_named(built, template_of, tmp_path):
    template, row = template_of(built), rows_for(built, tmp_path)[0]
    column, part = ("audios", "feature_extractor") if "audios" in row else ("images", "image_processor")
    cls = type(getattr(template.processor, part))
    reading.engine().take_counts()
    with mock.patch.object(cls, "__call__", autospec=True, side_effect=cls.__call__) as passes:
        for _ in range(8):
            encode(template, row)
    assert passes.call_count == 1 and reading.engine().take_counts() == {"decodes": 1}
    (bad := tmp_path / "bad.png").write_text("no image")
    with pytest.raises(MediaError, match=r"bad\.png"):
        encode(template, row | {column: [str(bad)]})


def test_qwen2_audio_has_its_processors_tokens(template_of, tmp_path):
    template = template_of("qwen2_audio")
    for samples in (1280, 1281, 1441, 16000, 16161, 16000 * 30):
        ours = encode(template, media.row("<audio>", audios=[media.wave(tmp_path / f"{samples}.wav", samples / 16000)]))
        theirs = template.processor(text="<|AUDIO|>", audio=[torch.zeros(samples).numpy()], sampling_rate=16000)
        token = template.config.audio_token_id
        assert ours["input_ids"].count(token) == list(theirs["input_ids"][0]).count(token) > 1, samples


@pytest.mark.exhaustive
@pytest.mark.parametrize("edge", [512, 1024, None])
def test_the_released_smolvlm_by_its_name_has_its_own_chat_format(edge, arguments, tmp_path):
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False),
        mock.patch.dict(os.environ, {"IMAGE_LONGEST_EDGE": str(edge)} if edge else {}),
    ):
        template = arguments(None, model="HuggingFaceTB/SmolVLM-256M-Instruct").get_template()
    paths = [media.picture(tmp_path / f"{seed}.png", 90, 60 * seed, seed) for seed in (1, 3)]
    turns = [("system", "Be brief."), ("user", "<image>Which?"), ("assistant", "Red."), ("user", "And <image> this?")]
    ours = encode(template, {"messages": [{"role": role, "content": text} for role, text in turns], "images": paths})
    image = {"type": "image"}
    parts = [["Be brief."], [image, "Which?"], ["Red."], ["And ", image, " this?"]]
    chat = [
        {"role": role, "content": [one if one is image else {"type": "text", "text": one} for one in own]}
        for (role, _), own in zip(turns, parts, strict=True)
    ]
    text = template.processor.apply_chat_template(chat, add_generation_prompt=True)
    size = {"size": {"longest_edge": edge}} if edge else {}
    theirs = template.processor(text=text, images=[list(map(Image.open, paths))], return_tensors="pt", **size)
    assert ours["input_ids"] == theirs["input_ids"][0].tolist()
    assert torch.equal(ours["pixel_values"][:, 0], theirs["pixel_values"][0])


def test_smolvlms_image_size_is_a_media_setting_that_a_checkpoint_remembers(arguments, miniature, tmp_path):
    row = media.row("<image>", images=[media.picture(tmp_path / "a.png", 50, 50)])
    model = shutil.copytree(miniature("smolvlm"), tmp_path / "model")
    with mock.patch.dict(os.environ):
        assert len(encode(arguments("smolvlm").get_template(), row)["pixel_values"]) == 5
        os.environ["IMAGE_LONGEST_EDGE"] = "64"
        stored.save(active_settings.current(arguments("smolvlm").get_template()), model)
        del os.environ["IMAGE_LONGEST_EDGE"]
        assert len(encode(arguments("smolvlm", model=str(model)).get_template(), row)["pixel_values"]) == 1
        for bad in ("100", "0", "large"):
            os.environ["IMAGE_LONGEST_EDGE"] = bad
            with pytest.raises(ConfigError, match="a multiple of 64, up to 384"):
                arguments("smolvlm").get_template()


@pytest.mark.parametrize(
    ("built", "flags", "kind", "cause"),
    [
        ("smolvlm", {"model_type": "idefics3"}, "image", "does not expand <image>.*set model_type: smolvlm"),
        ("smolvlm", {}, "video", "videos would not reach SmolVLM"),
        ("llava1_5_hf", {"template": "chatml"}, "image", "the template chatml leaves them out"),
        ("qwen2_5_omni", {"template": "qwen"}, "audio", "the template qwen leaves them out"),
        ("qwen2_audio", {"template": "qwen"}, "audio", "the template qwen leaves them out"),
    ],
)
def test_media_that_would_not_reach_the_model_are_refused(built, flags, kind, cause, template_of, kinds):
    reach = MediaReach(template_of(built, **flags))
    reach.check(kinds["text"])
    reach.check(kinds[kind] | {f"{kind}s": ["missing.mp4"]} if kind != "video" else kinds["text"])  # a row's own fault
    with pytest.raises(ConfigError, match=cause):
        reach.check(kinds[kind])


def test_a_text_model_is_refused_media(arguments, kinds, tmp_path):
    template = arguments(None, model=str(build_text(tmp_path)), model_type="qwen3", template="qwen").get_template()
    with pytest.raises(ConfigError, match="qwen3, takes only text"):
        MediaReach(template).check(kinds["image"])


def test_the_doctor_and_eval_refuse_a_blind_model(arguments, miniature, tmp_path):
    from swift_omni_grpo.tools.data.reader import Row
    from swift_omni_grpo.tools.evaluation.model import SwiftModel

    rows = rows_for("smolvlm", tmp_path)
    path = media.write_rows(tmp_path / "rows.jsonl", rows * 4)
    (finding,) = diagnose(write_recipe(tmp_path, miniature("smolvlm"), "idefics3", path)).findings
    assert finding.level == "error" and "set model_type: smolvlm" in finding.message
    with pytest.raises(ConfigError, match="images would not reach the model"):
        SwiftModel(arguments("smolvlm", model_type="idefics3", device_map="cpu"), 1).answer([Row(1, rows[0])], "whole")


@pytest.mark.parametrize("built", ["smolvlm", "qwen2_audio"])
def test_eval_can_hide_their_media(built, arguments, tmp_path):
    from swift_omni_grpo.tools.data.reader import Row
    from swift_omni_grpo.tools.evaluation.model import SwiftModel

    model, seen = SwiftModel(arguments(built, device_map="cpu", max_new_tokens=1), 1), []
    rows = [Row(1, row) for row in rows_for(built, tmp_path)[:1]]
    decoder = model._engine.model.get_decoder()
    with decoder.register_forward_pre_hook(lambda *given: seen.append(given[2]["inputs_embeds"]), with_kwargs=True):
        (whole,) = model.answer(rows, "whole")
        model.answer(rows, "muted" if whole.modalities == {"audio"} else "blanked")
    assert seen[0].shape == seen[1].shape and not torch.allclose(*seen)


@pytest.mark.parametrize(
    ("flags", "off"),
    [
        ({}, []),
        ({"beta": 0.1, "tuner_type": "lora"}, ["no old-policy pass, because of dropout", "groups, because of a KL"]),
        ({"num_iterations": 2, "freeze_aligner": False}, ["several optimizer steps", "because of trained towers"]),
    ],
)
def test_the_doctor_lists_the_optimizations(flags, off, miniature, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", rows_for("llava1_5_hf", tmp_path) * 4)
    found = diagnose(write_recipe(tmp_path, miniature("llava1_5_hf"), "llava1_5_hf", rows, **flags))
    assert found.findings == [] and json.loads(found.to_json())["optimizations"] == found.optimizations
    shown = found.render()
    assert "on   tower reuse" in shown and shown.count("off  ") == len(off) and all(cause in shown for cause in off)
