"""Makes Qwen3-Omni hear a sound of under a second the same way, whatever else is in the batch.

Its tower pads every one-second chunk to the batch's longest, and its convolutions see that padding. The trainer and
vLLM batch differently, so both now always pad to the full second, as they already do beside any longer sound.
"""

from typing import Any

import torch

from swift_omni_grpo.host.families import QWEN3
from swift_omni_grpo.utils.host import patch, wrap

_TOKENS_PER_CHUNK = 13


@patch
def short_audio() -> None:
    """transformers 4.57 to 5.19. Can go when the tower masks its padding, as Qwen2.5-Omni's does."""
    wrap(QWEN3.transformers("modeling", "AudioEncoder.forward"))(_beside_a_full_chunk)


@patch
def short_audio_in_vllm() -> None:
    """vLLM 0.23 to 0.32. Goes together with short_audio."""
    module = QWEN3.vllm_model.partition(":")[0]
    wrap(f"{module}:Qwen3OmniMoeAudioEncoder.forward")(_beside_a_full_chunk)


def _beside_a_full_chunk(
    original: Any, tower: Any, input_features: torch.Tensor, feature_lens: torch.Tensor, **kwargs: Any
) -> Any:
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
