"""`omni_wer`, `omni_cer` and `omni_rouge`: how much of a reference text the completion reproduces."""

import math
import re
from collections.abc import Callable

from swift_omni_grpo.rewards.answers import LONGEST_ANSWER, NO_ANSWER, agreed, answer_blocks, boxes, fold, references
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.words import UNSPACED, words

Words = tuple[str, ...]
_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")


def _read(text: str, longest: float = math.inf) -> Words | None:
    blocks = answer_blocks(text)
    if any(len(block) > longest for block in blocks):
        return None
    return agreed(words(fold(" ".join(boxes(block)) or block)) for block in blocks)


def _best(name: str, completion: str, solution: object, measure: Callable[[Words, Words], float]) -> float:
    golds = references(name, solution, _read, "the text that is spoken")
    # An answer so much longer than the solution would score next to nothing, and slowly.
    answer = _read(completion, LONGEST_ANSWER + 10 * len(str(solution)))
    return max(0.0, *(measure(gold, answer) for gold in golds)) if answer else NO_ANSWER


@reward
def omni_wer(completion: str, solution: object) -> float:
    """1 - word error rate, floored at 0. Each Chinese character is a word."""
    import jiwer

    return _best("omni_wer", completion, solution, lambda gold, said: 1 - jiwer.wer(" ".join(gold), " ".join(said)))


@reward
def omni_cer(completion: str, solution: object) -> float:
    """1 - character error rate, floored at 0."""
    import jiwer

    def spelt(text: Words) -> str:
        return _NEEDLESS_SPACE.sub("", " ".join(text))

    return _best("omni_cer", completion, solution, lambda gold, said: 1 - jiwer.cer(spelt(gold), spelt(said)))


@reward
def omni_rouge(completion: str, solution: object) -> float:
    """ROUGE-L's F-measure. Each Chinese character is a word."""
    from rapidfuzz.distance import LCSseq

    def measure(gold: Words, answer: Words) -> float:
        return 2 * LCSseq.similarity(gold, answer) / (len(gold) + len(answer))

    return _best("omni_rouge", completion, solution, measure)
