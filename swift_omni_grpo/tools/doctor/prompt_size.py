"""Measures a row's prompt.

Its media are decoded as in a run. For an Omni model, the tokens are then counted without the processor's costly pass.
"""

from dataclasses import dataclass, field
from typing import Any

from swift.template import StdTemplateInputs, Template
from swift.utils import remove_response

from swift_omni_grpo.media import reading
from swift_omni_grpo.media.audio_window import encoding_a_row, require_fit
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.models.token_counts import audio_window, count_tokens

KINDS = ("image", "audio", "video")


@dataclass(frozen=True)
class Size:
    """The size of a prompt, by each measure that vLLM limits."""

    tokens: int
    demand: int = 0  # the most embeddings needed at once: a video's and its audio's together
    items: dict[str, int] = field(default_factory=dict)  # as vLLM counts them


def inputs_of(row: dict[str, Any]) -> Any:
    """Return a row as the template's inputs, without a closing reference answer."""
    inputs = StdTemplateInputs.from_dict({k: v for k, v in row.items() if v is not None})
    remove_response(inputs.messages)
    return inputs


def tags_of(inputs: StdTemplateInputs) -> dict[str, tuple[int, int]]:
    """Return, for each kind of media, the number of tags in the text and the number of items given."""
    text = "".join([inputs.system or "", *(m["content"] for m in inputs.messages if isinstance(m["content"], str))])
    return {kind: (text.count(f"<{kind}>"), len(getattr(inputs, f"{kind}s"))) for kind in KINDS}


@encoding_a_row()
def measure(template: Template, inputs: StdTemplateInputs) -> Size:
    """Return a prompt's size, or raise MediaError or OverlongAudio. `template` must have no max_length."""
    spec = spec_of(template)
    if not (reading.reads_for(template) and spec.packs_media and spec.has_audio):
        items = {kind: given for kind, (_, given) in tags_of(inputs).items()}
        encoded = template._encode_truncated(inputs)
        grids = [grid for kind in KINDS for grid in encoded.get(f"{kind}_grid_thw", ())] if spec.packs_media else []
        spans = [int(grid.prod()) // template.processor.image_processor.merge_size**2 for grid in grids]
        return Size(len(encoded["input_ids"]), max(spans, default=0), items)
    template._preprocess_inputs(inputs)
    # The base class leaves one placeholder for each item, and the item itself resized.
    text = len(Template._encode(template, inputs)["input_ids"])
    audios = [s if isinstance(s, tuple) else (s, "audio") for s in template._trim_omni_v3_audios(inputs.audios)]
    for samples, _ in audios:
        require_fit(samples, audio_window(template.processor) or len(samples), template.sampling_rate)
    counts = count_tokens(
        template.processor,
        image_sizes=[(image.height, image.width) for image in inputs.images],
        video_sizes=[(len(video), *video.shape[-2:]) for video in inputs.videos],
        audio_lengths=[len(samples) for samples, _ in audios] or None,
        do_resize=False,
    )
    audio_tokens = {
        kind: [tokens for tokens, (_, of) in zip(counts.num_audio_tokens or (), audios, strict=True) if of == kind]
        for kind in ("audio", "video")
    }
    videos = counts.num_video_tokens
    spans = [
        *counts.num_image_tokens,
        *audio_tokens["audio"],
        *map(sum, zip(videos, audio_tokens["video"] or [0] * len(videos), strict=True)),
    ]
    return Size(
        text + sum(spans) - len(spans),
        max(spans, default=0),
        {"image": len(inputs.images), "audio": len(audios), "video": len(videos)},
    )
