"""Keeps the completions that were sampled one rollout early, for --async_generate, until their rows are trained on."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence

from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput

from swift_omni_grpo.records import VERSION, failure_of
from swift_omni_grpo.utils.rows import prompt_key


class StaleOutputs:
    """One rollout's outputs, each of which is handed out once, to a request with the same prompt and columns.

    The data loader alone decides which rows a step gets, so sampling early can neither lose nor repeat one.
    """

    def __init__(self, requests: Sequence[RolloutInferRequest], outputs: Sequence[RolloutOutput], version: int) -> None:
        """Keep the `outputs` of `requests`, labelled with the `version` of the weights that sampled them."""
        self._outputs: defaultdict[str, deque[list[RolloutOutput]]] = defaultdict(deque)
        for output in outputs:
            output.rollout_infos[VERSION] = version
        for request, own in zip(requests, _by_request(requests, outputs), strict=False):
            self._outputs[_key(request)].append(own)

    def take(self, request: RolloutInferRequest) -> list[RolloutOutput]:
        """Return the outputs for one request, or none if it has yet to be sampled."""
        waiting = self._outputs and self._outputs.get(_key(request))
        outputs = waiting.popleft() if waiting else []
        for output in outputs:
            output.response.id = request.uuid  # by which ms-swift finds the sample of a split trajectory
        return outputs


def _by_request(requests: Sequence[RolloutInferRequest], outputs: Sequence[RolloutOutput]) -> list[list[RolloutOutput]]:
    """Return each request's outputs. It has several only if a scheduler has split its trajectory."""
    if len(outputs) == len(requests):
        return [[output] for output in outputs]
    if any(map(failure_of, outputs)):  # a failure names no request, so all are sampled again, and it is reported then
        return []
    by_id: defaultdict[str, list[RolloutOutput]] = defaultdict(list)
    for output in outputs:
        by_id[output.response.id].append(output)
    return [by_id[request.uuid] for request in requests]


def _key(request: RolloutInferRequest) -> str:
    return prompt_key(vars(request)) + json.dumps(request.data_dict, default=repr)
