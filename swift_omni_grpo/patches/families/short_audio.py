"""Makes Qwen3-Omni encode audio of under a second the same way, whatever else is in the batch.

Its tower pads every one-second chunk to the batch's longest, and its convolutions see that padding. The trainer and
vLLM batch differently, so both are made to pad to the full second, as they already do beside any longer audio.
"""

from typing import Any

import torch

from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.utils.upstream import wrap

_TOKENS_PER_CHUNK = 13


@patch("{spec.modeling}AudioEncoder.forward", "transformers 4.57 to 5.19", "the tower masks its padding")
def short_audio(target: str) -> None:
    """Qwen3-Omni's features for audio of under a second depend on what else is in the batch."""
    wrap(target)(_padded_to_a_chunk)


@patch("{spec.vllm}AudioEncoder.forward", "vLLM 0.23, 0.32", "`short-audio` goes")
def short_audio_in_vllm(target: str) -> None:
    """vLLM's copy of Qwen3-Omni's audio tower also makes short audio's features depend on the batch."""
    wrap(target)(_padded_to_a_chunk)


def _padded_to_a_chunk(
    original: Original, tower: Any, input_features: torch.Tensor, feature_lens: torch.Tensor, **kwargs: Any
) -> Any:
    """Run the audio tower with a full chunk of zeros appended if every clip is shorter, and drop that chunk's output.

    `input_features` is (mel bins, frames of all clips), and `feature_lens` is (clips,).
    """
    chunk = 2 * tower.n_window
    if feature_lens.max() >= chunk:
        return original(tower, input_features, feature_lens=feature_lens, **kwargs)
    pad = torch.nn.functional.pad
    if kwargs.get("aftercnn_lens") is not None:
        kwargs["aftercnn_lens"] = pad(kwargs["aftercnn_lens"], (0, 1), value=_TOKENS_PER_CHUNK)
    lengths = pad(feature_lens, (0, 1), value=chunk)
    output = original(tower, pad(input_features, (0, chunk)), feature_lens=lengths, **kwargs)
    if isinstance(output, torch.Tensor):
        return output[:-_TOKENS_PER_CHUNK]
    output.last_hidden_state = output.last_hidden_state[:-_TOKENS_PER_CHUNK]
    return output
