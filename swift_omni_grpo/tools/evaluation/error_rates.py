"""Counts a row's errors for corpus WER and CER, which are all errors over all references' lengths."""

import functools
from collections.abc import Callable, Sequence
from statistics import fmean

import regex
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from swift_omni_grpo.rewards.answers import listed
from swift_omni_grpo.rewards.normalization import Normalizer, Words, answer_words, characters, fewest_errors, normalize

STANDARD = "standard"
_NOT_LATIN = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]")


@functools.cache
def _normalizer(name: str) -> Normalizer:
    if name == STANDARD:
        return normalize
    basic = functools.partial(BasicTextNormalizer, preserve_marks=True)
    clean: Callable[[str], str] = {"english": EnglishTextNormalizer, "basic": basic, "none": lambda: str}[name]()
    return lambda text: tuple(clean(text).split())


@functools.lru_cache(maxsize=1 << 16)  # each rate and each saving of the result asks again
def _words(text: str, normalizer: str) -> Words:
    return answer_words(text, _normalizer(normalizer)) or ()


def errors(rate: str, solution: object, completions: Sequence[str], normalizer: str) -> tuple[float, float]:
    """Return the edits and the closest reference's length, both on average over the completions."""
    texts = [str(text) for text in listed(solution) if text is not None] or [""]
    if normalizer == "english" and any(map(_NOT_LATIN.search, texts)):  # it would drop their vowel marks
        normalizer = STANDARD
    units: Callable[[Words], Sequence[str]] = (
        tuple if rate == "wer" else characters if normalizer == STANDARD else " ".join
    )
    references = [units(_words(text, normalizer)) for text in texts]
    edits, lengths = zip(
        *(fewest_errors(references, units(_words(one, normalizer))) for one in completions), strict=True
    )
    return fmean(edits), fmean(lengths)
