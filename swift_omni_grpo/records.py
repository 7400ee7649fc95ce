"""The records that one phase of a step hands to the next: ms-swift's own, extended with the data that they drop."""

import base64
import copy
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from swift.infer_engine.protocol import RolloutOutput, serialize_ndarray
from swift.rl_core.data import GRPOBatch, GRPOSample

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.utils.rows import TOOL_CALLS, RowFailure

if TYPE_CHECKING:
    from swift.infer_engine.protocol import ChatCompletionResponse

TURNS = "omni_turns"  # in a scheduler's rollout_infos, on the way to the trainer
VERSION = "omni_version"  # there too, of an output that was sampled one rollout early
TOOL_MEDIA = "omni_tool_media"  # the tools' media, by kind. Under ms-swift's own keys, it would inline every file
CUT_BY = "omni_cut_by"  # why no turn could be sampled after a tool call
_KEY = "omni_failure"
_KINDS = ("images", "audios", "videos")
_TEXT = ("input_ids", "labels", "loss_scale", "length")


@dataclass(frozen=True)
class Turn:
    """One turn of a rollout, with the prompt tokens that vLLM saw and the tokens that it sampled."""

    prompt: list[int]
    sampled: list[int]
    logps: list[float | None]  # None for a NaN. Empty where none were asked for
    experts: Any  # if vLLM reports them: an array of (tokens, layers, top k), as ms-swift puts one into JSON

    @classmethod
    def of(cls, response: "ChatCompletionResponse") -> "Turn":
        """Return the turn in a response's first choice."""
        choice = response.choices[0]
        logps = [token["logprob"] for token in (choice.logprobs or {}).get("content", ())]
        experts = serialize_ndarray(choice.routed_experts)
        return cls(response.prompt_token_ids or [], choice.token_ids or [], logps, experts)

    def agrees_until(self, ids: list[int]) -> int:
        """Return how many leading tokens of `ids` match this turn's prompt followed by its sampled tokens."""
        seen = self.prompt + self.sampled
        if ids[: len(seen)] == seen:
            return len(seen)
        return next((at for at, (a, b) in enumerate(zip(ids, seen, strict=False)) if a != b), len(ids))

    def __deepcopy__(self, _memo: dict[int, object]) -> "Turn":
        return self


@dataclass
class ToolCall:
    """One call that the model made, and its result. A call that cannot be read has no name."""

    turn: int  # counted from 1
    name: str = ""
    arguments: str = ""  # as JSON
    outcome: Literal["ok", "bad", "failed"] = "ok"  # a bad call is the model's fault, and a failed one the tool's
    result: str = ""  # as the model read it
    media: list[str] = field(default_factory=list)  # the kind of each item in the result
    span: list[float] | None = None  # the seconds that `watch` or `listen` fetched
    cause: str = ""  # of a failure
    traceback: str = ""


@dataclass
class OmniSample(GRPOSample):
    """One completion on its way from sampling to the loss.

    ms-swift's fields hold its messages, media, tokens (`encoded`), `rewards` and `advantages`. These are the rest.
    """

    # A data set's column of the same name as a field would be taken for it.
    vllm_turns: tuple[Turn, ...] = ()  # with the sampler's log-probs
    weights_version: int | None = None  # how many optimizer steps the weights that sampled it had taken
    needs_pass: bool = True  # False in a zero-variance group whose passes are skipped
    by_scheduler: bool = False  # a scheduler may have cut or replaced what was sampled
    rollout_failure: RowFailure | None = None
    unanswered: bool = False  # stands in for an evaluation row that cannot be served

    def apply_rollout_output(self, *, rollout_output: RolloutOutput) -> None:
        """Store a rollout's completion and turns in this sample, or else its failure."""
        self.rollout_failure = failure_of(rollout_output)
        self.weights_version = rollout_output.rollout_infos.pop(VERSION, None)
        if self.rollout_failure is None:
            recorded = [Turn(**turn) for turn in rollout_output.rollout_infos.pop(TURNS, ())]
            for kind, items in rollout_output.rollout_infos.pop(TOOL_MEDIA, {}).items():
                setattr(self, kind, _listed(getattr(self, kind)) + items)
            super().apply_rollout_output(rollout_output=rollout_output)
            self.vllm_turns = tuple(recorded or [Turn.of(rollout_output.response)])
            self.by_scheduler = rollout_output.messages is not None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(**call) for call in self.rollout_infos.get(TOOL_CALLS, ())]

    def to_infer_request(self, include_extra: bool = False) -> Any:
        """Return the request for vLLM, with all of the sample's media.

        ms-swift 4.6 passes only strings on, although its templates also take frame lists and data sets' records.
        """
        no_media: dict[str, Any] = {kind: [] for kind in _KINDS}
        request = GRPOSample.to_infer_request(replace(self, **no_media), include_extra)
        for kind in _KINDS:
            setattr(request, kind, list(map(_as_text, _listed(getattr(self, kind)))))
        return request

    def without_media(self) -> "OmniSample":
        """Return a shallow copy whose encoding holds only the text fields."""
        text = copy.copy(self)
        text.encoded = {name: self.encoded[name] for name in _TEXT if name in self.encoded}
        return text

    def as_row(self) -> dict[str, Any]:
        """Return the prompt as a data set row, without the completion, its tool calls or their results."""
        row, calls = self.to_template_dict(), self.tool_calls
        messages = row.get("messages", [])
        if calls:
            fetched = Counter(f"{kind}s" for call in calls for kind in call.media)
            row |= {kind: row[kind][:-count] for kind, count in fetched.items()}
            messages = messages[: -len(calls) - calls[-1].turn - 1]
        return {**row, "messages": messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages}


@dataclass
class MicroBatch(GRPOBatch):
    """ms-swift's micro-batch, with its samples and what the train-inference mismatch check needs."""

    samples: list[OmniSample] = field(default_factory=list)  # encoded, without their pixels
    media: list[Any] | None = None  # each computed sample's `Media`, where the inputs hold empty tensors for them
    policy_logps: torch.Tensor | None = None  # of the policy's first pass, which are compared with vLLM's
    perturbed_logps: torch.Tensor | None = None  # of a perturbed forward pass, if the mismatch check asks
    probe: tuple[torch.Tensor, torch.Tensor] | None = None  # a few (row, column) places, and that pass's logits there
    computed_rows: torch.Tensor | None = None  # (rows,), where zero-variance groups are left out

    @property
    def awaits_policy(self) -> bool:
        """Return whether the policy has yet to score this batch. One without samples is never checked."""
        return bool(self.samples) and self.policy_logps is None

    def ordinals(self, places: torch.Tensor) -> torch.Tensor:
        """Return how many computed tokens precede each (row, column) place, as (n,) for `places` of shape (n, 2)."""
        mask = self.computed_mask
        return (mask.flatten().cumsum(0) - 1).view_as(mask)[places[:, 0], places[:, 1]]

    @property
    def computed_mask(self) -> torch.Tensor:
        """Return `completion_mask`, (rows, tokens), without the rows whose log-probs were not computed."""
        rows = self.computed_rows
        return self.completion_mask if rows is None else self.completion_mask & rows[:, None]


def reward_row(
    row: dict[str, Any], answer: str, finish_reason: str | None, token_ids: list[int], **rollout_infos: object
) -> dict[str, Any]:
    """Return the columns that training would pass to a reward for this row and answer."""
    sample = GRPOSample.from_row({"messages": []} | row)
    sample.messages = [*(sample.messages or ()), {"role": "assistant", "content": answer}]
    sample.finish_reason, sample.response_token_ids = finish_reason, [token_ids]
    sample.rollout_infos = rollout_infos
    return sample.to_reward_row()


def failed_output(failure: RowFailure) -> RolloutOutput:
    """Return an empty completion that carries `failure`, so that ms-swift can pass it between ranks."""
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    response = {"model": "", "choices": [choice], "usage": usage}
    return RolloutOutput.model_validate(
        {"response": response, "rollout_infos": {_KEY: {"kind": failure.kind, "reason": failure.reason}}}
    )


def failure_of(output: RolloutOutput) -> RowFailure | None:
    """Return the failure that `failed_output` put into an output, or None for a real completion."""
    fields = (output.rollout_infos or {}).get(_KEY)
    return RowFailure(**fields) if fields else None


def _listed(items: object) -> list[Any]:
    return items if isinstance(items, list) else [items] if items else []


def _as_text(item: object) -> Any:
    """Return a media item as a string, or a list of frames as strings, so that it can travel as JSON."""
    if isinstance(item, list | tuple):
        return [_as_text(frame) for frame in item]
    content = (item.get("bytes") or item.get("path")) if isinstance(item, dict) else item
    if isinstance(content, bytes):
        return base64.b64encode(content).decode()
    if not isinstance(content, str):
        raise DataError(f"its media item {item!r:.100} is no path, URL, base64 text, or record with bytes or a path")
    return content
