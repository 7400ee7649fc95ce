"""Chooses the curves and the headline figures for a run."""

import math
from dataclasses import dataclass

import numpy as np

from swift_omni_grpo.tools.report.charts import Chart, Mark, Plotter, Series
from swift_omni_grpo.tools.report.figures import duration, figure, mean
from swift_omni_grpo.tools.report.incidents import Incident
from swift_omni_grpo.tools.report.stored_run import Points, Run
from swift_omni_grpo.utils.wording import plural, shorten

_COLOURS = 8
_GAP, _STOCK_GAP = "omni/logprob_gap", "rollout_correction/log_ppl_abs_diff"
_SECONDS = "omni/seconds/"
_OTHERS = (
    ("completions/mean_length", "Completion length", "Tokens, on average."),
    ("frac_reward_zero_std", "Zero-variance groups", "The share with all rewards equal."),
    ("kl", "KL to the reference", "Per token."),
)
_ENTROPIES = ("entropy/mean", "entropy/entropy_mean", "omni/entropy")  # --log_entropy's in each trainer; our estimate


@dataclass(frozen=True)
class Tile:
    """One headline figure at the top of the page."""

    label: str
    value: str
    remark: str
    tone: str = ""


@dataclass(frozen=True)
class Phase:
    """The time that one phase of a step takes."""

    series: Series
    seconds: float  # a step, on average
    share: float  # percent of the step


class Metrics:
    def __init__(self, run: Run, incidents: list[Incident]) -> None:
        self._run, self._incidents = run, incidents
        steps = [row["step"] for row in run.train + run.evals] or [0]
        self._plotter = Plotter(min(steps), max(steps))
        self.marks = [Mark(step, "plain", "Resumed") for step in run.resumes] + [
            Mark(one.step, one.tone, one.title) for one in incidents if one.step is not None and one.tone != "good"
        ]
        self._gaps = run.series(_GAP) or run.series(_STOCK_GAP)
        self.phases = self._phases()

    def curves(self) -> list[Chart]:
        """Return the main charts always, so that an absence is explained, and the others if they were logged."""
        run, lines, marks = self._run, self._plotter.lines, self.marks
        total = [Series("reward", 0, run.series("reward")), Series("reward", 1, run.series("eval_reward"), True)]
        functions = [
            Series(shorten(name, 40), (index + 2) % _COLOURS, run.series(f"{prefix}rewards/{name}/mean"), bool(prefix))
            for index, name in enumerate(run.names("rewards/", "/mean")[:_COLOURS])
            for prefix in ("", "eval_")
        ]
        norm, gaps = [Series("norm", 0, run.series("grad_norm"))], [Series("gap", 0, self._gaps)]
        gap = "Log-prob gap, vLLM to trainer." if self._gaps else "Measured only with vLLM."
        others = [lines(title, caption, [Series("mean", 0, run.series(key))]) for key, title, caption in _OTHERS]
        entropy = [Series("mean", 0, next(filter(None, map(run.series, _ENTROPIES)), []))]
        others.append(lines("Entropy", "Per token. Near 0, the policy has stopped exploring.", entropy))
        return [
            lines("Reward", "The weighted sum, averaged over a step's completions.", total, marks),
            lines("Reward functions", "Each one, before its weight.", functions, marks),
            lines("Gradient norm", "Before clipping.", norm, marks, may_log=True),
            lines("Train-inference mismatch", gap, gaps, marks, may_log=True),
            *(chart for chart in others if chart.shapes),
        ]

    def time(self) -> Chart:
        series = [phase.series for phase in self.phases]
        return self._plotter.lines("Over the run", "Seconds a step, on the rank that logs.", series, self.marks)

    def tiles(self) -> list[Tile]:
        run, kinds = self._run, [one.kind for one in self._incidents]
        tiles = [_trend("Reward", run.series("reward")), _trend("Evaluation reward", run.series("eval_reward"))]
        if self.phases:
            slowest = max(self.phases, key=lambda phase: phase.seconds)
            total = duration(sum(phase.seconds for phase in self.phases))
            tiles.append(Tile("A step takes", total, f"{slowest.share:.0f}% in {slowest.series.name}"))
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
        return [*filter(None, tiles), faults]

    def _phases(self) -> list[Phase]:
        series = [
            Series(shorten(name, 20), index, self._run.series(_SECONDS + name))
            for index, name in enumerate(self._run.names(_SECONDS)[:_COLOURS])
        ]
        seconds = [max(mean(value for _, value in one.points) or 0, 0) for one in series]
        total = sum(seconds)
        return [Phase(one, own, 100 * own / total) for one, own in zip(series, seconds, strict=True) if total]


def _trend(label: str, points: Points) -> Tile | None:
    """Return a tile that compares the last tenth of the run with the first, since one step says little."""
    if not points:
        return None
    values, count = [value for _, value in points], math.ceil(len(points) / 10)
    first, last = mean(values[:count]), mean(values[-count:])
    remark = f"from {figure(first)}" if len(points) > 1 and first is not None else f"at step {points[-1][0]:,}"
    return Tile(label, figure(values[-1] if last is None else last), remark, "bad" if last is None else "")
