"""Corpus WER and CER as speech papers report them: all errors over all reference words, after Whisper's normalisers."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.answers import answer_blocks, listed
from swift_omni_grpo.rewards.auto import route

RATES = ("wer", "cer")
_REWARDS = ("omni_wer", "omni_cer")


def reads_speech(reward: str, columns: Mapping[str, Any]) -> bool:
    try:
        return (route(columns.get("problem_type")).name if reward == "omni_auto" else reward) in _REWARDS
    except DataError:  # the reward itself reports a type that it does not know
        return False


def reference(solution: Any) -> str:
    """The first, of several."""
    first = next(iter(listed(solution)), None) if solution != "" else None
    return "" if first is None else _spoken(str(first))


def pick_normalizer(solutions: Iterable[Any]) -> str:
    """The English one drops accents, and reads numbers as English."""
    letters = [
        letter for solution in solutions for letter in reference(solution) if unicodedata.category(letter)[0] == "L"
    ]
    return "english" if sum(not letter.isascii() for letter in letters) <= len(letters) / 1000 else "basic"


@functools.cache
def _normalizer(name: str) -> Callable[[str], str]:
    return {"english": EnglishTextNormalizer, "basic": BasicTextNormalizer, "none": lambda: str}[name]()


@functools.lru_cache(maxsize=1 << 16)  # each category and each saving of the result asks again
def normalised(text: str, normalizer: str) -> str:
    return " ".join(_normalizer(normalizer)(text).split())


def errors(rate: str, solution: Any, completions: Sequence[str], normalizer: str) -> tuple[float, int]:
    """The edits, on average over the completions, and the length of the reference."""
    split: Callable[[str], Sequence[str]] = str.split if rate == "wer" else str
    gold, *said = (split(normalised(text, normalizer)) for text in (reference(solution), *map(_spoken, completions)))
    return fmean(Levenshtein.distance(gold, one) for one in said), len(gold)


def _spoken(text: str) -> str:
    return " ".join(answer_blocks(text))
