"""Logs a rollout's tool calls: how many there were, how many were bad, and which tools failed."""

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.records import CUT_BY, OmniSample
from swift_omni_grpo.utils.rows import TOOL_CALLS, describe
from swift_omni_grpo.utils.upstream import logger


def log_calls(backend: Backend, samples: list[OmniSample]) -> None:
    """Log the metrics of all ranks' samples, and record an event for each tool that failed. All ranks must call it."""
    own = [
        (describe(sample.as_row()), sample.tool_calls, sample.rollout_infos.get(CUT_BY))
        for sample in samples
        if TOOL_CALLS in sample.rollout_infos
    ]
    if not (completions := backend.gather(own)):
        return
    calls = [(row, call) for row, made, _ in completions for call in made]
    failed = [(row, call) for row, call in calls if call.outcome == "failed"]
    metrics = {
        "omni/tool_calls": len(calls) / len(completions),
        "omni/bad_tool_calls": sum(call.outcome == "bad" for _, call in calls) / max(len(calls), 1),
        "omni/tool_failures": len(failed),
    }
    backend.log(metrics)
    for name, (row, call) in {call.name: (row, call) for row, call in failed}.items():
        count = sum(one.name == name for _, one in failed)
        logger.warning(f"The tool {name} failed in {count} calls, as on {row}: {call.cause}")
        details = {"tool": name, "calls": count, "row": row, "cause": call.cause, "traceback": call.traceback}
        backend.events.record("tool_failure", step=backend.step, **details)
    for row, _, reason in completions:
        if reason:
            message = f"A completion of {row} got no turn after its tool call, and counts as truncated: {reason}."
            logger.warning_once(message, hash_id="omni-tools-cut")
