"""Says in one sentence whether B is better than A, and whether the gain survives muting or blanking."""

from collections.abc import Hashable, Mapping, Sequence

from swift_omni_grpo.tools.evaluation.intervals import Estimate, Statistic, estimate
from swift_omni_grpo.tools.evaluation.measures import ERROR_RATES
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE, Record

ByCondition = Mapping[str, Statistic]
_ACTS = {"muted": "muting", "blanked": "blanking"}
_SLIGHT, _HALF = 0.2, 0.5  # the share of a gain that may be lost, significantly and not, for it to survive
_FINDINGS = {
    "lost": "the gain comes from the {modality}, since {act} takes it away ({lost})",
    "partly lost": "part of the gain comes from the {modality}, and part survives {act} ({lost})",
    "survives": "the gain does not come from the {modality}, since most or all of it survives {act} ({lost})",
    "unclear": "these rows cannot tell whether the gain survives {act} ({lost})",
}


def verdict(name: str, first: ByCondition, second: ByCondition, clips: Sequence[Hashable], condition: str) -> Record:
    """Judge the two results by the figure `name`, of which they give the statistic under each condition."""
    change = estimate(clips, [second[condition]], [first[condition]])
    is_error = name in ERROR_RATES

    def gain(added: list[Statistic], subtracted: list[Statistic]) -> Estimate:
        return estimate(clips, subtracted, added) if is_error else estimate(clips, added, subtracted)

    def survival(hidden: str) -> Record:
        # What B loses is measured on its own, and beyond what A loses. A gain comes from a modality only if both are
        # above 0: by the second alone, it would whenever A does better without the modality than with it.
        tests = [(gain([second[WHOLE]], [second[hidden]]), gain([second[hidden]], [first[WHOLE]]))]
        if hidden in first:
            lost = gain([second[WHOLE], first[hidden]], [second[hidden], first[WHOLE]])
            tests.append((lost, gain([second[hidden]], [first[hidden]])))
        lost, kept = min(tests, key=lambda test: _lower_bound(test[0]))
        share = (lost["value"] or 0) / abs(change["value"] or 1)
        if _lower_bound(kept) <= 0:
            finding = "lost" if _lower_bound(lost) > 0 else "unclear"
        elif _lower_bound(lost) > 0:
            finding = "partly lost" if share > _SLIGHT else "survives"
        else:
            finding = "unclear" if share > _HALF else "survives"
        return {"finding": finding, "lost": lost, "kept": kept}

    a, b = [first[condition]], [second[condition]]
    outcome = "worse" if _lower_bound(gain(a, b)) > 0 else "better" if _lower_bound(gain(b, a)) > 0 else "no evidence"
    checks_gain = outcome == "better" and condition == WHOLE
    survivals = {hidden: survival(hidden) for hidden in HIDES if checks_gain and hidden in second}
    opening = "There is no evidence that B differs from A" if outcome == "no evidence" else f"B is {outcome} than A"
    clauses = [f"{opening} in {name} ({_figure(change)})"]
    for hidden, one in survivals.items():
        lost = f"lost: {_figure(one['lost'])}"
        clauses.append(_FINDINGS[one["finding"]].format(modality=HIDES[hidden], act=_ACTS[hidden], lost=lost))
    if checks_gain and not survivals:
        clauses.append("whether the gain survives muting or blanking is unknown, since B has no such answers")
    return {"figure": name, "outcome": outcome, "without": survivals, "sentence": "; ".join(clauses) + "."}


def _lower_bound(found: Estimate) -> float:
    return found["interval"][0] if found["interval"] else float("-inf")


def _figure(found: Estimate) -> str:
    if found["value"] is None:
        return "no row has the scores"
    if found["interval"] is None:
        return f"{found['value']:+.3f}, on too few clips for an interval"
    return "{:+.3f}, 95% interval {:+.3f} to {:+.3f}".format(found["value"], *found["interval"])
