"""Splits text into words and counts its errors, for the rewards and for the corpus figures alike."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import regex

from swift_omni_grpo.rewards.answers import agreed, answer_blocks, boxes, fold

Words = tuple[str, ...]
Normalizer = Callable[[str], Words]

# Scripts that are written without spaces, so that each character counts as a word. The ranges suit `re` too.
UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua48c\ua980-\ua9df"  # Tai, Balinese, Yi and Javanese
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3105-\u312f\u31f0-\u31ff"  # kana and Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
LETTER = rf"[^\W_{UNSPACED}]"
_PART = r"[\p{L}\p{M}\p{N}]"  # marks carry the vowels and tones of many scripts
_SPACED = rf"[{_PART}--[{UNSPACED}]]"
_WORD = regex.compile(
    rf"[{_PART}&&[{UNSPACED}]]|(?<!{_SPACED})-?\d+(?:\.\d+)?(?!{_SPACED})|{_SPACED}+[+#♯♭]{{0,2}}", regex.V1
)
_SILENT = regex.compile(r"['\p{Default_Ignorable_Code_Point}\N{ARABIC TATWEEL}]|(?<=\d),(?=\d{3}(?!\d))")
_NOISE_TAG = re.compile(r"\[[^\s\d\[\]][^\[\]\n]{0,40}\]|<[^\s\d<>][^<>\n]{0,40}(?<! )>")
_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
# NFKC splits these Thai and Lao letters in two, so that one error would count twice.
_SPLIT_LETTERS = {fold(letter): letter for letter in "\u0e33\u0eb3\u0edc\u0edd"}


def plain_words(text: str) -> Words:
    """Return the words without case, punctuation or variant forms. Vowel marks and a number's sign stay."""
    text = fold(text)
    for parts, letter in _SPLIT_LETTERS.items():
        text = text.replace(parts, letter)
    return tuple(_WORD.findall(_SILENT.sub("", text.casefold())))


def normalize(text: str) -> Words:
    """Return the plain words of a transcript, without noise tags such as `[noise]` and `<unk>`."""
    return plain_words(_NOISE_TAG.sub(" ", fold(text)))


def answer_words(text: str, normalizer: Normalizer = normalize, longest: float = math.inf) -> Words | None:
    """Return the words of the final answer, or None if there is none, several, or one of over `longest` characters."""
    blocks = answer_blocks(text)
    if any(len(block) > longest for block in blocks):
        return None
    return agreed(normalizer(" ".join(boxes(block)) or block) for block in blocks)


def characters(text: Words) -> str:
    """Join words, with a space only where both neighbours' scripts use spaces."""
    return _NEEDLESS_SPACE.sub("", " ".join(text))


def fewest_errors(references: Iterable[Sequence[str]], answer: Sequence[str]) -> tuple[int, int]:
    """Return the edits and the length of the reference against which the answer has the lowest error rate."""
    from rapidfuzz.distance import Levenshtein

    counts = ((Levenshtein.distance(reference, answer), len(reference)) for reference in references)
    return min(counts, key=lambda count: count[0] / max(count[1], 1))
