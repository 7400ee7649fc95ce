"""ms-swift's sample, with what its own drops from a rollout."""

from dataclasses import dataclass
from typing import Any

from swift.rl_core.data import GRPOSample

from swift_omni_grpo.host.vllm.failure import failure_of
from swift_omni_grpo.rollout.prompts import RowFailure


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

    def as_row(self) -> dict[str, Any]:
        """The prompt, without the completion."""
        row = self.to_template_dict()
        messages = row["messages"]
        return {**row, "messages": messages[:-1] if messages[-1]["role"] == "assistant" else messages}
