"""Builds one completion out of the model's turns and the tools' replies."""

from dataclasses import asdict, replace
from typing import Any

from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput
from swift.rollout.multi_turn import RolloutScheduler

from swift_omni_grpo.records import CUT_BY, TOOL_MEDIA, TURNS, Turn, failure_of
from swift_omni_grpo.tool_use.results import KINDS
from swift_omni_grpo.tool_use.toolbox import Reply, Toolbox
from swift_omni_grpo.utils.rows import TOOL_CALLS


class Trajectory:
    """One completion. Sample `request` and give the output to `take`, until `result` is set."""

    def __init__(
        self, scheduler: RolloutScheduler, request: RolloutInferRequest, prompt: dict[str, Any], toolbox: Toolbox
    ) -> None:
        """`prompt` is the request's messages and media, with each item in its list and a tag in its place."""
        self.request, self._first = request, request
        self.result: RolloutOutput | None = None
        self._scheduler, self._prompt, self._toolbox = scheduler, prompt, toolbox
        self._outputs: list[RolloutOutput] = []
        self._replies: list[list[Reply]] = []  # to each turn

    def take(self, output: RolloutOutput) -> None:
        """Add a turn, and run the tools that it calls.

        If a later turn could not be sampled, say because the context is full, the completion ends as a truncated one.
        """
        if failure := failure_of(output):
            self.result = self._finished(failure.reason) if self._outputs and failure.kind != "server" else output
            return
        self._outputs.append(output)
        choice, turn = output.response.choices[0], len(self._outputs)
        may_call = choice.finish_reason != "length" and turn < self._scheduler.max_turns
        if not (replies := may_call and self._toolbox.answer(choice.message.content or "", turn)):
            self.result = self._finished()
            return
        self._replies.append(replies)
        media = {kind: self._prompt[kind] + items for kind, items in self._fetched().items()}
        self.request = replace(self._first, messages=self._messages(), **media)

    def _tokens(self) -> list[tuple[list[int], list[int]]]:
        """Return each turn's tokens and their loss mask. A response prefix is among them, and is not trained."""
        return [self._scheduler.get_response_token_data(self._first, one.response.choices[0]) for one in self._outputs]

    def _messages(self) -> list[dict[str, Any]]:
        """Return the prompt and the answered turns. These stay tokens, so that no tag in their text takes effect."""
        messages = [dict(message) for message in self._prompt["messages"]]
        for (tokens, _), replies in zip(self._tokens(), self._replies, strict=False):
            messages.append({"role": "assistant", "content": tokens})
            messages += [{"role": "tool", "content": reply.call.result} for reply in replies]
        return messages

    def _fetched(self) -> dict[str, list[str]]:
        items = [item for replies in self._replies for reply in replies for item in reply.media]
        return {f"{kind}s": [item.source for item in items if item.kind == kind] for kind in KINDS}

    def _finished(self, cut_by: str | None = None) -> RolloutOutput:
        response, turns = self._outputs[-1].response, [Turn.of(one.response) for one in self._outputs]
        infos: dict[str, Any] = {"num_turns": len(turns), TURNS: list(map(vars, turns))}
        if cut_by:  # the model never saw the last replies
            del self._replies[-1]
            response.choices[0].finish_reason, infos[CUT_BY] = "length", cut_by
        infos[TOOL_CALLS] = [asdict(reply.call) for replies in self._replies for reply in replies]
        # Media that stood inside the messages have moved to their lists.
        infos[TOOL_MEDIA] = {
            kind: self._prompt[kind][len(getattr(self._first, kind) or ()) :] + items
            for kind, items in self._fetched().items()
        }
        tokens, masks = zip(*self._tokens(), strict=True)
        return RolloutOutput(
            response=response,
            messages=[*self._messages(), {"role": "assistant", "content": response.choices[0].message.content or ""}],
            response_token_ids=list(tokens),
            response_loss_mask=list(masks),
            rollout_logprobs=[turn.logps for turn in turns if turn.logps],
            rollout_infos=infos,
        )
