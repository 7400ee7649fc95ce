"""Refuses audio that a feature extractor would cut at the end of its window."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from swift_omni_grpo.errors import OverlongAudio

# A lossy codec fills its last frame with near-silence, so a clip of 30 s may decode to a little more.
_PADDING_SECONDS, _PADDING_LEVEL = 0.1, 0.01
# The lengths of the silences that replace missing tracks in the row that is being encoded, or None outside a row.
_silences: ContextVar[set[int] | None] = ContextVar("silences", default=None)


@contextlib.contextmanager
def encoding_a_row() -> Iterator[None]:
    """Turn `require_fit` on in this thread. Elsewhere, as in a reward's own Whisper, an extractor may cut."""
    token = _silences.set(set())
    try:
        yield
    finally:
        _silences.reset(token)


def allow_cut(silence: np.ndarray) -> None:
    """Exempt the silence that stands in for a video's missing track, since none of it was recorded."""
    if (lengths := _silences.get()) is not None:
        lengths.add(len(silence))


def require_fit(samples: np.ndarray, window: int, rate: int) -> None:
    """Raise OverlongAudio if a row's audio goes on after `window` samples."""
    silences, rest = _silences.get(), np.abs(samples[window:])
    if silences is None or not len(rest) or (len(samples) in silences and not np.any(samples)):
        return
    padding = _PADDING_SECONDS * rate
    if len(rest) > padding or rest.sum() / padding > _PADDING_LEVEL:
        raise OverlongAudio(
            f"its audio lasts {len(samples) / rate:.2f} s, and the model's processor takes {window / rate:g} s. "
            "Split or shorten it"
        )
