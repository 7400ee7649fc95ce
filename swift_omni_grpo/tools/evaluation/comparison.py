"""Compares two results on the same rows: the paired differences, the verdict, and the rows that changed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.evaluation.figures import by_value, clips_of, one_answer, require_by
from swift_omni_grpo.tools.evaluation.intervals import Statistic, estimate
from swift_omni_grpo.tools.evaluation.measures import STANDARD, corpus_figure, measures
from swift_omni_grpo.tools.evaluation.pairing import pair_rows
from swift_omni_grpo.tools.evaluation.rescoring import can_rescore, rescore
from swift_omni_grpo.tools.evaluation.results import Record, columns_of, under
from swift_omni_grpo.tools.evaluation.verdict import verdict

FORMAT = 1
# These score an answer's form, so that they decide the verdict only where no other reward does.
_FORMAT_REWARDS = ("format", "repetition", "soft_overlong", "cosine")


def compare(
    first: Record,
    second: Record,
    by: Sequence[str],
    condition: str,
    figure: str | None = None,
    normalizer: str | None = None,
) -> Record:
    """Return the differences, each the second minus the first, and the verdict by `figure`."""
    both = (first, second)
    if not all(condition in one["conditions"] for one in both):
        shared = [name for name in first["conditions"] if name in second["conditions"]]
        raise DataError(f"Not both have the condition {condition}. They share {', '.join(shared)}.")
    pairs, notes = pair_rows(first, second)
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    rewards, scoring_notes = _score_alike(first, second, sides)
    rows, clips = sides[1], clips_of(sides[1])
    require_by(by, map(columns_of, rows))
    by = by or list(first.get("by", {}) | second.get("by", {}))
    # Earlier releases stored the normalizer that they had guessed from all the rows.
    chosen = (one["normalizer"] for one in (second, first) if "scoring" in one and one.get("normalizer"))
    normalizer = normalizer or next((name for name in chosen if name != STANDARD), STANDARD)
    before = measures(sides[0], rewards, list(first["conditions"]), normalizer)
    after = measures(sides[1], rewards, list(second["conditions"]), normalizer)

    def of_rows(indices: Sequence[int]) -> Record:
        own = [clips[index] for index in indices]
        found = {
            name: _difference(own, before[name][condition][indices], after[name][condition][indices])
            for name in after
            if name in before
        }
        return {name: one for name, one in found.items() if one}

    differences = of_rows(range(len(rows)))
    figure = _verdict_figure(figure, list(differences), rewards, rows)
    return {
        "format": FORMAT,
        "checkpoints": [one["checkpoint"] for one in both],
        "condition": condition,
        "unpaired": [len(one["rows"]) - len(pairs) for one in both],
        "normalizer": normalizer if "wer" in after else None,
        "rows": len(rows),
        "differences": differences,
        "clips": len(set(clips)),
        "verdict": verdict(figure, before[figure], after[figure], clips, condition),
        "one_answer": list(map(one_answer, sides)),
        "notes": notes + scoring_notes,
        "by": {column: by_value(rows, column, "differences", of_rows) for column in by},
        "changed": [row for pair in zip(*sides, strict=True) if (row := _changed(pair, rewards, condition))],
    }


def _score_alike(first: Record, second: Record, sides: list[list[Record]]) -> tuple[list[str], list[str]]:
    """Give both results' paired rows scores from the same rewards. Return those rewards, and notes."""
    # The first release stored no digest, and the second no version of its scoring.
    same_scoring = len({(one.get("scoring"), "digest" in one) for one in (first, second)}) == 1
    shared = [name for name in second["scores"] if name in first["scores"]]
    names = list(dict.fromkeys([*shared, *second["scores"], *first["scores"]]))
    possible = [name for name in names if can_rescore(name, sides[1])]
    if not (shared or possible) and can_rescore("omni_auto", sides[1]):
        names, possible = [*names, "omni_auto"], ["omni_auto"]
    again = [name for name in possible if not (same_scoring and name in shared)]
    if not (rewards := [name for name in names if name in shared + again]):
        had = " and ".join(", ".join(one["scores"]) for one in (first, second))
        raise DataError(
            f"The two share no reward, and none can score the saved answers again: they have {had}. "
            "Evaluate both with the same --reward_funcs."
        )
    notes = [f"The saved answers were scored again by {', '.join(again)}."] * bool(again)
    notes += dict.fromkeys(note for name in again for rows in sides for note in rescore(rows, name))
    if left_out := [name for name in names if name not in rewards]:
        notes.append(f"Left out {', '.join(left_out)}: only one result has it, and it cannot score saved answers.")
    if not same_scoring and (kept := [name for name in shared if name not in again]):
        notes.append(f"The scores of {', '.join(kept)} are the saved ones, which two different releases gave.")
    return rewards, notes


def _verdict_figure(asked: str | None, figures: list[str], rewards: list[str], rows: list[Record]) -> str:
    """Return the figure of the verdict: by default the first reward for correctness, or its corpus figure."""
    if not figures:
        raise DataError(f"No row has a score from {', '.join(rewards)} in both. Evaluate with other --reward_funcs.")
    if asked and asked not in figures:
        raise DataError(f"--figure {asked} is not among those compared. Choose one of {', '.join(figures)}.")
    scored = [name for name in rewards if name in figures] or figures
    reward = min(scored, key=lambda name: name.endswith(_FORMAT_REWARDS))
    corpus = {corpus_figure(reward, columns_of(row)) for row in rows}
    return asked or next((name for name in figures if corpus == {name}), reward)


def _difference(clips: list[str | int], first: Statistic, second: Statistic) -> Record | None:
    """Return both values and their difference over the rows that count in both, or None if there are none."""
    counted = ~np.isnan(first.counts + second.counts).any(axis=1, keepdims=True)
    first, second = (replace(one, counts=np.where(counted, one.counts, np.nan)) for one in (first, second))
    if (change := estimate(clips, [second], [first]))["value"] is None:
        return None
    values = {"first": estimate(clips, [first])["value"], "second": estimate(clips, [second])["value"]}
    return values | {"difference": change["value"], "interval": change["interval"], "rows": int(counted.sum())}


def _changed(pair: Sequence[Record], rewards: list[str], condition: str) -> Record | None:
    first, second = (under(row, condition) for row in pair)
    scores = {name: [first["scores"][name], second["scores"][name]] for name in rewards}
    if not (scores := {name: both for name, both in scores.items() if None not in both and both[0] != both[1]}):
        return None
    about = {name: pair[1].get(name) for name in ("id", "line", "solution")}
    return about | {"scores": scores, "completions": [first["completion"], second["completion"]]}
