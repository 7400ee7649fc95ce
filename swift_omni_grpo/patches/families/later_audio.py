"""Makes Qwen3-Omni's spectrogram of an audio clip the same in every turn of a rollout."""

from typing import TYPE_CHECKING, Any

from swift.template.utils import get_token_backed_response_ids

from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches import Original, wrapping

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template


@wrapping("swift.template.templates.qwen:Qwen2_5OmniTemplate._encode", "ms-swift 4.6", "each clip is padded alone")
def later_audio(original: Original, template: "Template", inputs: "StdTemplateInputs") -> dict[str, Any]:
    """A row's audio is padded to its longest, so a later turn's audio changes the last frame of an earlier turn's.

    The prompt's clips are therefore processed as they were in the first turn, and each later one alone.
    """
    sampled = (at for at, one in enumerate(inputs.messages) if get_token_backed_response_ids(one["content"]))
    texts = [one["content"] for one in inputs.messages[next(sampled, len(inputs.messages)) :]]
    tags = ("<audio>", "<video>") if template.use_audio_in_video else ("<audio>",)
    later = sum(text.count(tag) for text in texts if isinstance(text, str) for tag in tags)
    encoded = original(template, inputs)
    audios = inputs.audios
    if not (later and len(audios) > 1 and later_audio.applies_to(spec_of(template))):
        return encoded
    first = max(len(audios) - later, 1)
    groups = [audios[:first], *([audio] for audio in audios[first:])]
    options = {"text": "", "images": None, "videos": None, "do_resize": False, "return_tensors": "pt"}
    mels = [mel for group in groups for mel in template.processor(audio=group, **options)["input_features"]]
    encoded["input_features"] = features = encoded["input_features"].clone()  # the processor's output is cached
    for place, mel in zip(features, mels, strict=True):
        place[:, : mel.shape[1]] = mel
    return encoded
