"""A prompt's failure in the form that ms-swift passes between ranks: an empty completion that says why."""

from typing import Any

from swift.infer_engine.protocol import RolloutOutput

from swift_omni_grpo.utils.rows import RowFailure

_KEY = "omni_failure"


def failed_output(failure: RowFailure) -> RolloutOutput:
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    response = {"model": "", "choices": [choice], "usage": usage}
    return RolloutOutput.model_validate(
        {"response": response, "rollout_infos": {_KEY: {"kind": failure.kind, "reason": failure.reason}}}
    )


def failure_of(output: Any) -> RowFailure | None:
    fields = (output.rollout_infos or {}).get(_KEY)
    return RowFailure(**fields) if fields else None
