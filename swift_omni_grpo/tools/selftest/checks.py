"""Defines what each of the self-test's runs must show. A check returns its figure, or raises Failed with the cause."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from swift_omni_grpo.tools.selftest.runs import STEPS, Outcome

# The miniature's noise is 2e-7 and 1e-3 for the gap, and 1e-6 and 1e-2 for the gradient.
_GAP = {"float32": 1e-4, "bfloat16": 1e-2}
_GRADIENT = {"float32": 1e-4, "bfloat16": 5e-2}


class Failed(Exception):
    """A check did not pass."""


@dataclass(frozen=True)
class Check:
    """One row of the self-test's table: its name, the run that it reads, and the function that judges that run."""

    name: str
    run: str
    judge: Callable[[Outcome, str], str]  # given the dtype too
    needs_gpu: str = ""  # why


def _require(holds: object, otherwise: str | None) -> None:
    if not holds:
        raise Failed(otherwise)


def _gap(outcome: Outcome, dtype: str, steps: int = STEPS) -> str:
    logged = outcome.steps[:steps]
    _require(len(logged) == steps, outcome.failure or f"It made {len(logged)} steps of {steps}.")
    _require(all("omni/logprob_gap" in step for step in logged), "A step logged no gap. Is the mismatch check off?")
    gaps = [step["omni/logprob_gap"] for step in logged]
    _require(all(gap <= _GAP[dtype] for gap in gaps), f"The gaps {gaps} are not all within {_GAP[dtype]:g}.")
    _require(logged[0]["grad_norm"] > 0, "No weight moved, so a stale one would not show.")
    _require(steps < STEPS or not outcome.failure, outcome.failure)
    return f"gap {max(gaps):.1e}"


def _sleep(outcome: Outcome, dtype: str) -> str:
    gap = _gap(outcome, dtype)
    _require(outcome.found["slept"], "vLLM was awake while the trainer worked.")
    return f"level 2, {gap}"


def _load_reports(outcome: Outcome, dtype: str) -> str:
    report = outcome.found.get("load_report", "")
    _require(report or outcome.steps, outcome.failure)
    _require("vLLM skipped" in report, report or "A skipped tensor went unnoticed.")
    return "a skipped tensor is named"


def _recovery(outcome: Outcome, dtype: str) -> str:
    gap = _gap(outcome, dtype)
    _require(outcome.steps[-1]["omni/recoveries"] == 1, "The trainer did not notice that the engine was killed.")
    return f"no step lost, {gap}"


def _gradients(outcome: Outcome, dtype: str) -> str:
    _require(not outcome.failure, outcome.failure)
    error, ratio = outcome.found["gradient_error"], outcome.steps[-1].get("omni/token_ratio", 1)
    _require(error <= _GRADIENT[dtype], f"The gradients differ by {error:.1e}, against {_GRADIENT[dtype]:g}.")
    _require(ratio > 1.5, "The prompt was not shared. Is OMNI_GRPO_SHARED_PREFIX off?")
    return f"{error:.1e} apart, with {ratio:.1f} times fewer tokens"


def _ranks(outcome: Outcome, dtype: str) -> str:
    gap = _gap(outcome, dtype)
    _require(outcome.found["ranks"] == 2 and outcome.found["ranks_agree"], "The two ranks' weights differ.")
    return f"equal weights, {gap}"


CHECKS = (
    Check("colocate: on-policy", "colocate", _gap),
    Check("colocate: sleep and wake", "colocate", _sleep, "vLLM cannot sleep on a CPU"),
    Check("colocate: load reports", "colocate", _load_reports),
    Check("server: on-policy over the link", "server", partial(_gap, steps=STEPS - 1)),  # up to the kill
    Check("server: load reports", "server", _load_reports),
    Check("server: a killed engine is recovered", "server", _recovery),
    Check("savings: equal gradients", "savings", _gradients),
    Check("teacher: equal gradients", "teacher", _gradients),
    Check("two ranks: on-policy", "ranks", _ranks),
    Check("Megatron: on-policy", "megatron", _gap),
    Check("Megatron: equal gradients", "megatron-savings", _gradients),
)
