"""ms-swift's sample, with what its own drops from a rollout."""

import base64
from dataclasses import dataclass, replace
from typing import Any

from swift.rl_core.data import GRPOSample

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.host.vllm.failure import failure_of
from swift_omni_grpo.utils.rows import RowFailure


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
        request = GRPOSample.to_infer_request(replace(self, images=[], audios=[], videos=[]), include_extra)
        for kind in ("images", "audios", "videos"):
            items = getattr(self, kind) or []
            setattr(request, kind, [_as_text(item) for item in (items if isinstance(items, list) else [items])])
        return request

    def as_row(self) -> dict[str, Any]:
        """The prompt, without the completion."""
        row = self.to_template_dict()
        messages = row.get("messages", [])
        return {**row, "messages": messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages}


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
