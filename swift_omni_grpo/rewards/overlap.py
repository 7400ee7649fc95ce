"""`omni_wer`, `omni_cer` and `omni_rouge`: score how much of a reference text the completion reproduces."""

from collections.abc import Callable, Sequence

from swift_omni_grpo.rewards.answers import LONGEST_ANSWER, NO_ANSWER, references
from swift_omni_grpo.rewards.normalization import (
    Normalizer,
    Words,
    answer_words,
    characters,
    fewest_errors,
    normalize,
    plain_words,
)
from swift_omni_grpo.rewards.registry import reward


def _read(name: str, completion: str, solution: object, normalizer: Normalizer) -> tuple[list[Words], Words | None]:
    """Return the words of each reference, and those of the answer if there is one."""
    texts = references(
        name, solution, lambda text: text if answer_words(text, plain_words) else None, "the text that is spoken"
    )
    # An answer so much longer than the solution would score next to nothing, and slowly.
    answer = answer_words(completion, normalizer, LONGEST_ANSWER + 10 * len(str(solution)))
    return [answer_words(text, normalizer) or () for text in texts], answer


def _accuracy(name: str, completion: str, solution: object, units: Callable[[Words], Sequence[str]]) -> float:
    golds, answer = _read(name, completion, solution, normalize)
    if answer is None or (not answer and all(golds)):  # no words are right where the reference is noise alone
        return NO_ANSWER
    edits, length = fewest_errors(map(units, golds), units(answer))
    return max(0.0, 1 - edits / max(length, 1))


@reward
def omni_wer(completion: str, solution: object) -> float:
    """Return 1 - word error rate, floored at 0. In a script without spaces, each character is a word."""
    return _accuracy("omni_wer", completion, solution, tuple)


@reward
def omni_cer(completion: str, solution: object) -> float:
    """Return 1 - character error rate, floored at 0."""
    return _accuracy("omni_cer", completion, solution, characters)


@reward
def omni_rouge(completion: str, solution: object) -> float:
    """Return ROUGE-L's F-measure. In a script without spaces, each character is a word."""
    from rapidfuzz.distance import LCSseq

    golds, answer = _read("omni_rouge", completion, solution, plain_words)
    if not answer:
        return NO_ANSWER
    return max(2 * LCSseq.similarity(gold, answer) / (len(gold) + len(answer)) for gold in golds)
