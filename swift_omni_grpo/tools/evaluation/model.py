"""Loads one model as `swift infer` does, and answers rows with or without a modality."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from copy import deepcopy

import torch
from swift.arguments import InferArguments
from swift.infer_engine.protocol import ChatCompletionResponse
from swift.pipelines.infer.infer import SwiftInfer
from swift.utils import parse_args

from swift_omni_grpo.errors import ConfigError, OmniGRPOError
from swift_omni_grpo.media.reach import MediaReach
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.evaluation.ablation import REQUEST_INDEX, Ablation, enable_ablation
from swift_omni_grpo.tools.evaluation.results import Answer
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import suggestion

_ENGINE_BATCH = 64  # answers at a time for an engine that does its own batching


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

    def __init__(self, args: InferArguments, num_samples: int) -> None:
        enable_ablation()
        self._pipeline = SwiftInfer(args)
        self._engine = self._pipeline.infer_engine
        self._engine.strict = False  # a row that cannot be encoded comes back as its exception
        self._config = dataclasses.replace(args.get_request_config(), return_details=True, stream=False)
        is_plain = args.infer_backend == "transformers" and args.max_batch_size > 0
        self.batch_size = max((args.max_batch_size if is_plain else _ENGINE_BATCH) // num_samples, 1)
        self._reach = MediaReach(self._engine.template)
        self.drops_video_audio = not getattr(self._engine.template, "use_audio_in_video", True)

    def answer(self, rows: Sequence[Row], hidden: str | None) -> list[Answer | Problem]:
        """Return each row's answer, or why it has none. `hidden` is "audio", "image" or None."""
        for row in rows:
            self._reach.check(row.values)
        ablation = self._engine.template.omni_ablation = Ablation(hidden)
        requests = [deepcopy(row.values) | {REQUEST_INDEX: index} for index, row in enumerate(rows)]
        try:
            responses = self._engine.infer(requests, self._config, use_tqdm=False, **self._pipeline.infer_kwargs)
        except (ValueError, torch.cuda.OutOfMemoryError) as error:  # one long prompt can fail its whole batch
            if len(rows) > 1:
                logger.warning(f"A batch failed ({error}); trying its rows one at a time.")
                return [self.answer([row], hidden)[0] for row in rows]
            responses = [error]
        return [_outcome(rows[index].line, response, ablation, index) for index, response in enumerate(responses)]


def _outcome(line: int, response: ChatCompletionResponse | Exception, media: Ablation, index: int) -> Answer | Problem:
    if isinstance(response, OmniGRPOError):
        return Problem(line, str(response))
    if isinstance(response, Exception):
        logger.warning(f"The row on line {line} failed.", exc_info=response)
        return Problem(line, f"{type(response).__name__}: {response!s:.300}")
    choice, seen, unreachable = response.choices[0], media.found[index], media.unreachable[index]
    text, tokens = choice.message.content, response.usage.prompt_tokens
    return Answer(text, tokens, choice.finish_reason, list(choice.token_ids or ()), seen - unreachable, unreachable)
