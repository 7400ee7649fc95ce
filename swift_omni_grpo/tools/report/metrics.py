"""Chooses the curves and the headline figures for a run."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from swift_omni_grpo.tools.report.charts import Chart, Mark, Series
from swift_omni_grpo.tools.report.formatting import duration, figure, mean
from swift_omni_grpo.tools.report.incidents import Incident
from swift_omni_grpo.tools.report.stored_run import Points, Run
from swift_omni_grpo.utils.wording import plural, shorten

_COLOURS = 8
_SECONDS = "omni/seconds/"
_OTHERS = (
    ("completions/mean_length", "Completion length", "Tokens, on average."),
    ("frac_reward_zero_std", "Zero-variance groups", "The share with all rewards equal."),
    ("kl", "KL to the reference", "Per token."),
    ("omni/tool_calls", "Tool calls", "For each completion, on average."),
    ("omni/bad_tool_calls", "Bad tool calls", "The share that was malformed or out of range."),
)
_ENTROPIES = ("entropy/mean", "entropy/entropy_mean", "omni/entropy")  # --log_entropy's in each trainer; our estimate


@dataclass(frozen=True)
class Tile:
    """One headline figure at the top of the page."""

    label: str
    value: str
    remark: str
    tone: str = ""


class Metrics:
    """A run's charts and tiles, and the mean time of each phase of a step."""

    def __init__(self, run: Run, incidents: list[Incident]) -> None:
        self._run, self._incidents = run, incidents
        steps = [row["step"] for row in run.train + run.evals] or [0]
        self._chart = partial(Chart, range(min(steps), max(steps) + 1))
        self._marks = [Mark(step, "plain", "Resumed") for step in run.resumes] + [
            Mark(one.step, one.tone, one.title) for one in incidents if one.step is not None and one.tone != "good"
        ]
        self._gaps = run.series("omni/logprob_gap") or run.series("rollout_correction/log_ppl_abs_diff")
        names = run.names(_SECONDS)[:_COLOURS]
        times = [Series(shorten(name, 20), colour, run.series(_SECONDS + name)) for colour, name in enumerate(names)]
        self.time = self._chart("Over the run", "Seconds a step, on the rank that logs.", times, self._marks)
        self.phases = [(one, max(mean(value for _, value in one.points) or 0, 0)) for one in times]
        self.step_seconds = sum(seconds for _, seconds in self.phases)

    def curves(self) -> list[Chart]:
        """Return the main charts always, so that an absence is explained, and the others if they were logged."""
        run, chart, marks = self._run, self._chart, self._marks
        total = [Series("reward", 0, run.series("reward")), Series("reward", 1, run.series("eval_reward"), True)]
        functions = [
            Series(shorten(name, 40), (index + 2) % _COLOURS, run.series(f"{prefix}rewards/{name}/mean"), bool(prefix))
            for index, name in enumerate(run.names("rewards/", "/mean")[:_COLOURS])
            for prefix in ("", "eval_")
        ]
        norms = [Series("norm", 0, run.series("grad_norm"))]
        gap = "Log-prob gap, vLLM to trainer." if self._gaps else "Measured only with vLLM."
        others = [chart(title, caption, [Series("mean", 0, run.series(key))], ()) for key, title, caption in _OTHERS]
        entropy = [Series("mean", 0, next(filter(None, map(run.series, _ENTROPIES)), []))]
        others.append(chart("Entropy", "Per token. Near 0, the policy has stopped exploring.", entropy, ()))
        return [
            chart("Reward", "The weighted sum, averaged over a step's completions.", total, marks),
            chart("Reward functions", "Each one, before its weight.", functions, marks),
            chart("Gradient norm", "Before clipping.", norms, marks, may_log=True),
            chart("Train-inference mismatch", gap, [Series("gap", 0, self._gaps)], marks, may_log=True),
            *(one for one in others if one.series),
        ]

    def tiles(self) -> list[Tile]:
        run, kinds = self._run, [one.kind for one in self._incidents]
        rewards = {"Reward": run.series("reward"), "Evaluation reward": run.series("eval_reward")}
        tiles = [_trend(label, points) for label, points in rewards.items() if points]
        if total := self.step_seconds:
            slowest, seconds = max(self.phases, key=lambda phase: phase[1])
            tiles.append(Tile("A step takes", duration(total), f"{seconds / total:.0%} in {slowest.name}"))
        if self._gaps:
            alarms, worst = kinds.count("drift"), np.max([value for _, value in self._gaps])
            tone = "warn" if alarms or not math.isfinite(worst) else ""
            remark = plural(alarms, "alarm") if alarms else "no alarm"
            tiles.append(Tile("Largest mismatch", figure(worst), remark, tone))
        if norms := [value for _, value in run.series("grad_norm")]:
            finite, skipped = list(filter(math.isfinite, norms)), kinds.count("skipped_step")
            odd = len(norms) - len(finite)
            trouble = f"{plural(skipped, 'step')} skipped" if skipped else f"{odd:,} not finite" if odd else ""
            median = figure(float(np.median(finite)) if finite else math.nan)
            remark = trouble or f"at most {figure(max(finite))}"
            tiles.append(Tile("Median gradient norm", median, remark, "bad" if trouble else ""))
        count = sum(one.tone != "good" for one in self._incidents)
        tone = "bad" if any(one.tone == "bad" for one in self._incidents) else "warn" if count else ""
        faults = Tile("Faults and warnings", f"{count:,}", f"{plural(len(run.quarantined), 'file')} quarantined", tone)
        return [*tiles, faults]


def _trend(label: str, points: Points) -> Tile:
    """Return a tile that compares the last tenth of the run with the first, since one step says little."""
    values, count = [value for _, value in points], math.ceil(len(points) / 10)
    first, last = mean(values[:count]), mean(values[-count:])
    remark = f"from {figure(first)}" if len(points) > 1 and first is not None else f"at step {points[-1][0]:,}"
    return Tile(label, figure(values[-1] if last is None else last), remark, "bad" if last is None else "")
