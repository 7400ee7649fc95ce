"""`omni_bleu` and `omni_chrf`: score a translation against its references, with sacreBLEU."""

import regex

from swift_omni_grpo.rewards.answers import NO_ANSWER, fold, references
from swift_omni_grpo.rewards.normalization import answer_words
from swift_omni_grpo.rewards.registry import reward

# Each character of these scripts is a token. sacreBLEU's own tokenizers for them need the language, or a download.
_UNSPACED = regex.compile(
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*"
)
_WORD = regex.compile(r"[\w\p{S}]+")


def read(text: str, longest: int) -> str:
    """Return the final answer with spaces around unspaced scripts' characters, or "" if it is overlong or ambiguous."""
    words = answer_words(text, lambda block: tuple(_UNSPACED.sub(r" \g<0> ", fold(block)).split()), longest)
    return " ".join(words or ())


def _both(name: str, completion: str, solution: object) -> tuple[str, list[str]]:
    # An answer so much longer than the solution would score next to nothing, and fill sacreBLEU's caches.
    longest = 500 + 10 * len(str(solution))
    return read(completion, longest), references(name, solution, lambda text: read(text, longest), "its translation")


@reward
def omni_bleu(completion: str, solution: object) -> float:
    """Return the sentence BLEU, from 0 to 1. Shared punctuation alone earns nothing."""
    import sacrebleu

    answer, golds = _both("omni_bleu", completion, solution)
    if not answer:
        return NO_ANSWER
    if answer in golds or set(_WORD.findall(answer)).isdisjoint(_WORD.findall(" ".join(golds))):
        return float(answer in golds)
    return min(sacrebleu.sentence_bleu(answer, golds).score / 100, 1.0)


@reward
def omni_chrf(completion: str, solution: object) -> float:
    """Return the sentence chrF, from 0 to 1."""
    import sacrebleu

    answer, golds = _both("omni_chrf", completion, solution)
    return sacrebleu.sentence_chrf(answer, golds).score / 100 if answer else NO_ANSWER
