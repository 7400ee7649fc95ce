"""Turns a result's rows into statistics: the rewards' means, and corpus WER, CER, BLEU and chrF."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards import translation
from swift_omni_grpo.rewards.answers import listed
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.rewards.normalization import Normalizer, Words, answer_words, characters, fewest_errors, normalize
from swift_omni_grpo.tools.evaluation.intervals import Array, Statistic, mean_of
from swift_omni_grpo.tools.evaluation.results import Record, samples, under

STANDARD = "standard"
CORPUS_FIGURES = {"omni_wer": "wer", "omni_cer": "cer", "omni_bleu": "bleu", "omni_chrf": "chrf"}
ERROR_RATES = ("wer", "cer")
_NOT_LATIN = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]")


def corpus_figure(reward: str, columns: Mapping[str, object]) -> str | None:
    """Return the corpus figure that stands for a reward on this row, if one does."""
    try:
        return CORPUS_FIGURES.get(route(columns.get("problem_type")).name if reward == "omni_auto" else reward)
    except DataError:  # the reward itself reports a type that it does not know
        return None


def measures(
    rows: Sequence[Record], rewards: Sequence[str], conditions: Sequence[str], normalizer: str
) -> dict[str, dict[str, Statistic]]:
    """Return each reward's mean, and the corpus figures of transcribed or translated rows, under each condition."""
    found = {
        name: {one: mean_of([under(row, one)["scores"][name] for row in rows]) for one in conditions}
        for name in rewards
    }
    kinds = [{corpus_figure(name, row.get("columns", {})) for name in rewards} for row in rows]
    for names in (ERROR_RATES, ("bleu", "chrf")):
        if indices := [index for index, own in enumerate(kinds) if own.intersection(names)]:
            for name in names:
                found[name] = {one: _corpus(name, rows, indices, one, normalizer) for one in conditions}
    return found


def _corpus(name: str, rows: Sequence[Record], indices: list[int], condition: str, normalizer: str) -> Statistic:
    """Return a corpus figure in which only the rows at `indices` count."""
    answers = [(rows[at]["solution"], [one["completion"] for one in samples(rows[at], condition)]) for at in indices]
    if name in ERROR_RATES:
        own = Statistic(np.array([errors(name, *one, normalizer) for one in answers]), high=math.inf)
    else:
        own = _translation(BLEU(force=True) if name == "bleu" else CHRF(), answers)
    counts = np.full((len(rows), own.counts.shape[1]), np.nan)
    counts[indices] = own.counts
    return Statistic(counts, own.of_sums, high=own.high)


def errors(rate: str, solution: object, completions: Sequence[str], normalizer: str) -> tuple[float, float]:
    """Return the edits and the closest reference's length, both on average over the completions."""
    texts = [str(text) for text in listed(solution) if text is not None] or [""]
    if normalizer == "english" and any(map(_NOT_LATIN.search, texts)):  # it would drop their vowel marks
        normalizer = STANDARD
    join: Callable[[Words], str] = characters if normalizer == STANDARD else " ".join
    units: Callable[[Words], Sequence[str]] = tuple if rate == "wer" else join
    references = [units(_words(text, normalizer)) for text in texts]
    edits, length = np.mean([fewest_errors(references, units(_words(one, normalizer))) for one in completions], axis=0)
    return edits, length


@functools.lru_cache(maxsize=1 << 16)  # each rate and each saving of the result asks again
def _words(text: str, normalizer: str) -> Words:
    return answer_words(text, _normalizer(normalizer)) or ()


@functools.cache
def _normalizer(name: str) -> Normalizer:
    if name == STANDARD:
        return normalize
    clean = {"english": EnglishTextNormalizer(), "basic": BasicTextNormalizer(preserve_marks=True), "none": str}[name]
    return lambda text: tuple(clean(text).split())


def _translation(metric: BLEU | CHRF, answers: Iterable[tuple[object, list[str]]]) -> Statistic:
    """Return sacreBLEU's corpus score from its counts for each row, as its own significance tests do."""

    def read(text: object) -> str:
        return "" if text is None else translation.read(str(text), sys.maxsize)

    def counts(solution: object, completions: list[str]) -> Array:
        references = [[read(text)] * len(completions) for text in listed(solution) or [None]]
        return np.mean(metric._extract_corpus_statistics(list(map(read, completions)), references), axis=0)

    def of_sums(sums: Array) -> Array:
        return np.array([min(metric._compute_score_from_stats(row.tolist()).score / 100, 1.0) for row in sums])

    return Statistic(np.array([counts(*one) for one in answers]), of_sums)
