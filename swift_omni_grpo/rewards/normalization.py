"""Normalizes transcripts and counts their errors, for the rewards and for the corpus figures alike."""

import re
from collections.abc import Callable, Iterable, Sequence

from swift_omni_grpo.rewards.answers import agreed, answer_blocks, boxes, fold
from swift_omni_grpo.rewards.words import UNSPACED, words

Words = tuple[str, ...]
Normalizer = Callable[[str], Words]

_NOISE_TAG = re.compile(r"\[[^\s\d\[\]][^\[\]\n]{0,40}\]|<[^\s\d<>][^<>\n]{0,40}(?<! )>")
_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
# NFKC splits these Thai and Lao letters in two, so that one error would count twice.
_SPLIT_LETTERS = {fold(letter): letter for letter in "\u0e33\u0eb3\u0edc\u0edd"}


def plain_words(text: str) -> Words:
    """Return the words without case, punctuation or variant forms. Vowel and tone marks stay."""
    text = fold(text)
    for parts, letter in _SPLIT_LETTERS.items():
        text = text.replace(parts, letter)
    return words(text)


def normalize(text: str) -> Words:
    """Return the plain words of a transcript, without noise tags such as `[noise]` and `<unk>`."""
    return plain_words(_NOISE_TAG.sub(" ", fold(text)))


def answer_words(text: str, normalizer: Normalizer = normalize) -> Words | None:
    """Return the words of the final answer, or None if the text gives no answer or several."""
    return agreed(normalizer(" ".join(boxes(block)) or block) for block in answer_blocks(text))


def characters(text: Words) -> str:
    """Join words, with a space only where both neighbours' scripts use spaces."""
    return _NEEDLESS_SPACE.sub("", " ".join(text))


def fewest_errors(references: Iterable[Sequence[str]], answer: Sequence[str]) -> tuple[int, int]:
    """Return the edits and the length of the reference against which the answer has the lowest error rate."""
    from rapidfuzz.distance import Levenshtein

    counts = ((Levenshtein.distance(reference, answer), len(reference)) for reference in references)
    return min(counts, key=lambda count: count[0] / max(count[1], 1))
