"""Turns a result's rows into statistics: the rewards' means, and corpus WER, CER, BLEU and chrF."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards import translation
from swift_omni_grpo.rewards.answers import listed
from swift_omni_grpo.rewards.auto import route
from swift_omni_grpo.tools.evaluation.error_rates import errors
from swift_omni_grpo.tools.evaluation.intervals import Array, Statistic, mean_of
from swift_omni_grpo.tools.evaluation.saved import Record, samples, under

CORPUS_FIGURES = {"omni_wer": "wer", "omni_cer": "cer", "omni_bleu": "bleu", "omni_chrf": "chrf"}
ERROR_RATES = ("wer", "cer")


def corpus_figure(reward: str, columns: Mapping[str, object]) -> str | None:
    """Return the corpus figure that stands for a reward on this row, if one does."""
    try:
        return CORPUS_FIGURES.get(route(columns.get("problem_type")).name if reward == "omni_auto" else reward)
    except DataError:  # the reward itself reports a type that it does not know
        return None


def measures(rows: Sequence[Record], rewards: Iterable[str], condition: str, normalizer: str) -> dict[str, Statistic]:
    """Return each reward's mean, and the corpus figures of the rows that are transcribed or translated."""
    found = {name: mean_of([under(row, condition)["scores"][name] for row in rows]) for name in rewards}
    kinds = [{corpus_figure(name, row.get("columns", {})) for name in found} for row in rows]
    for names in (ERROR_RATES, ("bleu", "chrf")):
        answers = {
            place: (row["solution"], [one["completion"] for one in samples(row, condition)])
            for place, row in enumerate(rows)
            if kinds[place].intersection(names)
        }
        for name in names if answers else ():
            if name in ERROR_RATES:
                own = Statistic(np.array([errors(name, *one, normalizer) for one in answers.values()]), high=math.inf)
            else:
                own = _translation(BLEU(force=True) if name == "bleu" else CHRF(), answers.values())
            counts = np.full((len(rows), own.counts.shape[1]), np.nan)
            counts[list(answers)] = own.counts
            found[name] = Statistic(counts, own.of_sums, high=own.high)
    return found


def _translation(metric: BLEU | CHRF, answers: Iterable[tuple[object, list[str]]]) -> Statistic:
    """Return sacreBLEU's corpus score from its counts for each row, as its own significance tests do."""

    def read(text: object) -> str:
        return "" if text is None else translation.read(str(text), sys.maxsize) or ""

    def counts(solution: object, completions: list[str]) -> Array:
        references = [[read(text)] * len(completions) for text in listed(solution) or [None]]
        return np.mean(metric._extract_corpus_statistics(list(map(read, completions)), references), axis=0)

    def of_sums(sums: Array) -> Array:
        return np.array([min(metric._compute_score_from_stats(row.tolist()).score / 100, 1.0) for row in sums])

    return Statistic(np.array([counts(*one) for one in answers]), of_sums)
