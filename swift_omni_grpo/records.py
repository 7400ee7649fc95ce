"""What one phase of a step hands to the next: ms-swift's records, with what its own drop."""

import base64
import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from swift.infer_engine.protocol import RolloutOutput
from swift.rl_core.data import GRPOBatch, GRPOSample

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.utils.rows import RowFailure

_KEY = "omni_failure"
_KINDS = ("images", "audios", "videos")
_TEXT = ("input_ids", "labels", "loss_scale", "length")


@dataclass
class OmniSample(GRPOSample):
    rollout_prompt_ids: list[int] | None = None
    rollout_failure: RowFailure | None = None
    unanswered: bool = False  # stands in for an evaluation row that cannot be served

    def apply_rollout_output(self, *, rollout_output: Any) -> None:
        self.rollout_failure = failure_of(rollout_output)
        if self.rollout_failure is None:
            super().apply_rollout_output(rollout_output=rollout_output)
            # A scheduler reports its last turn's prompt, which the trainer never encodes on its own.
            single_turn = rollout_output.messages is None
            self.rollout_prompt_ids = rollout_output.response.prompt_token_ids if single_turn else None

    def to_infer_request(self, include_extra: bool = False) -> Any:
        """ms-swift 4.6 passes only strings on, although its templates take frame lists and data sets' records."""
        no_media: dict[str, Any] = {kind: [] for kind in _KINDS}
        request = GRPOSample.to_infer_request(replace(self, **no_media), include_extra)
        for kind in _KINDS:
            items = getattr(self, kind) or []
            setattr(request, kind, [_as_text(item) for item in (items if isinstance(items, list) else [items])])
        return request

    def without_media(self) -> "OmniSample":
        """A copy, of whose encoding only the text is left."""
        text = copy.copy(self)
        text.encoded = {name: self.encoded[name] for name in _TEXT if name in self.encoded}
        return text

    def as_row(self) -> dict[str, Any]:
        """The prompt, without the completion."""
        row = self.to_template_dict()
        messages = row.get("messages", [])
        return {**row, "messages": messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages}


@dataclass
class MicroBatch(GRPOBatch):
    samples: list[OmniSample] = field(default_factory=list)  # encoded, without their pixels
    awaits_policy: bool = False  # the next pass is the policy's first, which the drift check compares with vLLM
    policy_logps: torch.Tensor | None = None  # of that pass
    probe: tuple[torch.Tensor, torch.Tensor] | None = None  # a few (row, column) places, and that pass's logits there
    computed_rows: torch.Tensor | None = None  # where a tied group's are left out

    def ordinals(self, places: torch.Tensor) -> torch.Tensor:
        """How many computed tokens come before each (row, column) place."""
        mask = self.computed_mask
        return (mask.flatten().cumsum(0) - 1).view_as(mask)[places[:, 0], places[:, 1]]

    @property
    def computed_mask(self) -> torch.Tensor:
        """The completion tokens whose log-probs are real."""
        rows = self.computed_rows
        return self.completion_mask if rows is None else self.completion_mask & rows[:, None]


def reward_row(row: dict[str, Any], answer: str, finish_reason: str | None, token_ids: list[int]) -> dict[str, Any]:
    """The columns that training would give a reward with this answer."""
    sample = GRPOSample.from_row({"messages": []} | row)
    sample.messages = [*(sample.messages or ()), {"role": "assistant", "content": answer}]
    sample.finish_reason, sample.response_token_ids = finish_reason, [token_ids]
    return sample.to_reward_row()


def failed_output(failure: RowFailure) -> RolloutOutput:
    """A failure in the form that ms-swift passes between ranks: an empty completion that says why."""
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    response = {"model": "", "choices": [choice], "usage": usage}
    return RolloutOutput.model_validate(
        {"response": response, "rollout_infos": {_KEY: {"kind": failure.kind, "reason": failure.reason}}}
    )


def failure_of(output: Any) -> RowFailure | None:
    fields = (output.rollout_infos or {}).get(_KEY)
    return RowFailure(**fields) if fields else None


def _as_text(item: Any) -> Any:
    """So that it can travel as JSON."""
    if isinstance(item, list | tuple):
        return [_as_text(frame) for frame in item]
    content = (item.get("bytes") or item.get("path")) if isinstance(item, dict) else item
    if isinstance(content, bytes):
        return base64.b64encode(content).decode()
    if not isinstance(content, str):
        raise DataError(f"its media item {item!r:.100} is no path, URL, base64 text, or record with bytes or a path")
    return content
