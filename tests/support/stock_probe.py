"""Asks the unpatched hosts the questions that tests/contract asks the patched ones."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from swift_omni_grpo import install
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches import applied
from swift_omni_grpo.utils.upstream import resolve


def profile_largest_image(processor):
    """Run vLLM's own profiling code on this processor. Returns the size that it asked about, and the count."""
    from vllm.model_executor.models.transformers.multimodal import MultiModalProcessingInfo

    options = SimpleNamespace(mm_processor_kwargs=None)
    config = SimpleNamespace(multimodal_config=options, get_multimodal_config=lambda: options)
    context = SimpleNamespace(model_config=config, get_hf_processor=lambda **_: processor, get_merged_mm_kwargs=dict)
    info = MultiModalProcessingInfo(context)
    size = getattr(info, "get_image_size_with_most_features", None) or info.get_max_image_size
    return size(), info.get_max_image_tokens()


def vllm_model(template):
    """vLLM's model class with its config and no weights: enough to ask it for positions."""
    cls = resolve(f"{spec_of(template).vllm}ThinkerForConditionalGeneration")
    model = cls.__new__(cls)
    torch.nn.Module.__init__(model)
    model.config = template.config.thinker_config
    return model


def position_errors(template, row):
    """How many prompt tokens vLLM places elsewhere than the trainer, counting the first sampled one."""
    from swift_omni_grpo.rollout.engine_input import engine_input

    template.set_mode("transformers")
    encoded = template.encode(dict(row))
    prompt, tokens = engine_input(template, encoded), encoded["input_ids"]
    features = []
    for modality, ranges in prompt.get("mm_placeholders", {}).items():
        for span, item in zip(ranges, prompt["mm_kwargs"][modality], strict=True):
            # vLLM's own ranges for a video with sound begin at the audio marker.
            place = SimpleNamespace(offset=span.offset - (span.is_embed is not None))
            features.append(SimpleNamespace(modality=modality, data=item, mm_position=place))
    positions, offset = vllm_model(template).get_mrope_input_positions(tokens, features)
    positions = torch.cat([positions, torch.full((3, 1), len(tokens) + offset)], dim=1)

    template.set_mode("train")
    batch = template.data_collator([encoded | {"input_ids": [*tokens, 32], "labels": [*tokens, 32]}])
    return int((positions != batch["position_ids"][:, 0]).any(0).sum())


def plain_template_reads(model, video):
    """Who reads a file for a program that has no ms-swift arguments, as told by the error."""
    from swift import get_processor, get_template

    install()
    template = get_template(get_processor(model, model_type="qwen3_omni_moe"))
    try:
        template.encode({"messages": [{"role": "user", "content": "<video>?"}], "videos": [str(video)]})
    except Exception as error:
        return type(error).__name__


def main(folder):
    from swift import get_model_processor, get_template

    given, found = json.loads((folder / "in.json").read_text()), {}
    for family, path in given["models"].items():
        model, processor = get_model_processor(path, model_type=family, torch_dtype=torch.float32, device_map="cpu")
        template = get_template(processor)
        template.model = model
        try:
            profiling = profile_largest_image(processor)
        except AttributeError as error:
            profiling = str(error)
        positions = {}
        for kind, row in given["kinds"].items():
            try:
                positions[kind] = position_errors(template, row)
            except RuntimeError as error:
                positions[kind] = str(error)
        found[family] = {"profiling": profiling, "positions": positions}
    guess = resolve("vllm.model_executor.models.qwen2_5_omni_thinker:check_interleaved_audio_video")
    found["interleaving"] = {
        layout: guess(
            *(torch.tensor([c == kind for c in layout]) for kind in "VA"), layout.count("V"), layout.count("A")
        )
        for layout in ("VAVA", "VAVA..VAVA", "AAVV")
    }
    assert not applied()
    found["after install()"] = plain_template_reads(given["models"]["qwen3_omni_moe"], folder / "missing.mp4")
    (folder / "out.json").write_text(json.dumps(found))


if __name__ == "__main__":
    # The two readers that need no FFmpeg on the machine.
    os.environ.update(SWIFT_AUDIO_LOAD_BACKEND="soundfile_pyav", FORCE_QWENVL_VIDEO_READER="decord")
    main(Path(sys.argv[1]))
