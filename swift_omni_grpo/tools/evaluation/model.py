"""Loads one model as `swift infer` does, and answers rows with or without a modality or tools."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from swift.arguments import InferArguments
from swift.infer_engine.protocol import ChatCompletionResponse, RolloutInferRequest, RolloutOutput
from swift.pipelines.infer.infer import SwiftInfer
from swift.utils import parse_args

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.media.reach import MediaReach
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample, failed_output, failure_of
from swift_omni_grpo.tool_use.scheduler import OmniTools
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.ablation import REQUEST_INDEX, Ablation, enable_ablation
from swift_omni_grpo.tools.evaluation.results import HIDES, NO_TOOLS, Answer
from swift_omni_grpo.utils.rows import TOOL_CALLS, RowFailure
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import suggestion

_ENGINE_BATCH = 64  # answers at a time for an engine that does its own batching
_FOR_REWARDS = ("num_turns", TOOL_CALLS)


def parse_arguments(flags: list[str]) -> InferArguments:
    """Return `swift infer`'s arguments. This loads the plugins, but no weights."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            args, unknown = parse_args(InferArguments, flags)
    except SystemExit:  # argparse's way to refuse a value
        raise ConfigError(said.getvalue().rpartition("error: ")[2].strip()) from None
    if unknown:
        hint = suggestion(unknown[0], [f"--{field.name}" for field in dataclasses.fields(InferArguments)], "")
        raise ConfigError(f"Neither `omni-grpo eval` nor `swift infer` takes {unknown[0]}. {hint}".strip())
    spec = spec_of(args)
    if args.infer_backend == "vllm" and args.adapters and not (spec.vllm_takes_adapters or args.merge_lora):
        raise ConfigError(f"vLLM takes no adapter for {spec.title}. Add --merge_lora true, or use transformers.")
    return args


class SwiftModel:
    """Answers rows through the engine of `swift infer`."""

    def __init__(self, args: InferArguments, num_samples: int, tools: dict[str, Any] | None = None) -> None:
        """`tools` has the options of `omni_tools`, if the model is to call tools."""
        enable_ablation()
        self._pipeline = SwiftInfer(args)
        self._engine = self._pipeline.infer_engine
        self._engine.strict = False  # a row that cannot be encoded comes back as its exception
        self._config = dataclasses.replace(args.get_request_config(), return_details=True, stream=False)
        is_plain = args.infer_backend == "transformers" and args.max_batch_size > 0
        self.batch_size = max((args.max_batch_size if is_plain else _ENGINE_BATCH) // num_samples, 1)
        self._reach = MediaReach(template := self._engine.template)
        self._tools = tools and OmniTools(**tools, template=template, tokenizer=template.tokenizer)
        self.drops_video_audio = not getattr(self._engine.template, "use_audio_in_video", True)

    def answer(self, rows: Sequence[Row], condition: str) -> list[Answer | Problem]:
        """Return each row's answer under a condition, or why it has none."""
        for row in rows:
            self._reach.check(row.values)
        ablation = self._engine.template.omni_ablation = Ablation(HIDES.get(condition))
        requests = [row.values | {REQUEST_INDEX: index} for index, row in enumerate(rows)]
        with_tools = self._tools and condition != NO_TOOLS
        outputs = self._with_tools(self._tools, requests) if with_tools else self._sample(requests)
        return [_outcome(rows[index].line, output, ablation, index) for index, output in enumerate(outputs)]

    def _with_tools(self, scheduler: Any, rows: list[dict[str, Any]]) -> list[RolloutOutput]:
        """Sample the rows as a trainer does with `omni_tools`."""

        def sample(requests: list[RolloutInferRequest], _config: object) -> list[RolloutOutput]:
            turns = (
                {name: getattr(one, name) for name in ("messages", "images", "audios", "videos")} for one in requests
            )
            return self._sample([rows[int(one.uuid)] | turn for one, turn in zip(requests, turns, strict=True)])

        samples = (OmniSample.from_row(row | {"request_id": str(index)}) for index, row in enumerate(rows))
        requests = [one.to_infer_request(include_extra=True) for one in samples]
        scheduler.describe_tools(requests)
        return scheduler.run_batch(requests, sample(requests, None), sample, self._config)

    def _sample(self, rows: list[dict[str, Any]]) -> list[RolloutOutput]:
        try:
            responses = self._engine.infer(deepcopy(rows), self._config, use_tqdm=False, **self._pipeline.infer_kwargs)
        except (ValueError, torch.cuda.OutOfMemoryError) as error:  # one long prompt can fail its whole batch
            if len(rows) > 1:
                logger.warning(f"A batch failed ({error}); trying its rows one at a time.")
                return [self._sample([row])[0] for row in rows]
            responses = [error]
        return list(map(_output, responses))


def _output(response: ChatCompletionResponse | Exception) -> RolloutOutput:
    if not isinstance(response, Exception):
        return RolloutOutput(response=response)
    if isinstance(response, OmniGRPOError):
        return failed_output(RowFailure("unusable", str(response)))
    logger.warning("A row failed.", exc_info=response)
    return failed_output(RowFailure("unusable", f"{type(response).__name__}: {response!s:.300}"))


def _outcome(line: int, output: RolloutOutput, media: Ablation, index: int) -> Answer | Problem:
    if failure := failure_of(output):
        return Problem(line, failure.reason)
    choice, seen, unreachable = output.response.choices[0], media.found[index], media.unreachable[index]
    text, tokens = choice.message.content, output.response.usage.prompt_tokens
    answer = Answer(text, tokens, choice.finish_reason, list(choice.token_ids or ()), seen - unreachable, unreachable)
    answer.rollout_infos = {name: value for name, value in output.rollout_infos.items() if name in _FOR_REWARDS}
    return answer
