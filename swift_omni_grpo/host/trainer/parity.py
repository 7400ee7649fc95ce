"""The checks that run on every rollout: equal tokens, equal log-probs, and no media token among the choices."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object
from swift.utils import get_logger

from swift_omni_grpo.compute.constancy import has_dropout
from swift_omni_grpo.errors import ParityError
from swift_omni_grpo.guards.drift import FP32_LIMIT, HALF_PRECISION_LIMIT, DriftAlarm, Sampler
from swift_omni_grpo.guards.tokens import first_difference
from swift_omni_grpo.host.families import family_of, has_known_media, media_token_ids
from swift_omni_grpo.host.trainer.passes import plan_of
from swift_omni_grpo.host.trainer.ranks import raise_together
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.rows import describe, media_of

logger = get_logger()
_BARRED_LOGIT = -1e4  # no probability, yet finite, so that the entropy is too
_PROBED_TOKENS = 256  # a rank and rollout, where the sampler's cuts must be redone on whole rows of logits


def on_output(module: torch.nn.Module, hook: Callable[[Any], object]) -> Any:
    """A context in which `hook` sees each output of `module`; it may change it in place."""

    def call(_module: Any, _inputs: Any, output: Any) -> None:
        hook(output)

    return module.register_forward_hook(call)


def _policy_of(model: Any) -> Any:
    return model.thinker if family_of(model) else model


class Placeholders:
    """Takes media tokens out of the policy's distribution, where it samples and where it is scored."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        bars = settings.bar_placeholders and has_known_media(trainer.template)
        self.ids = sorted(media_token_ids(trainer.template.processor).values()) if bars else []
        self._trainer = trainer
        self._scored = bool(self.ids) and not trainer.args.use_liger_kernel
        if self.ids and not self._scored:
            logger.warning(
                "Liger's loss makes its own logits: media tokens are barred from sampling, not from scoring."
            )

    def barred_in(self, model: Any, *, scoring: bool = False) -> contextlib.AbstractContextManager[None]:
        model = self._trainer.accelerator.unwrap_model(model)
        if not (self._scored if scoring else self.ids) or not has_known_media(model):
            return contextlib.nullcontext()
        ids = torch.tensor(self.ids, device=self._trainer.accelerator.device)
        head = _policy_of(model).lm_head
        return on_output(head, lambda logits: logits.index_fill_(-1, ids.to(logits.device), _BARRED_LOGIT))

    def tidy(self, logps: torch.Tensor, completion_mask: torch.Tensor) -> torch.Tensor:
        """A longer prompt's placeholders are scored too, then masked; in bf16 their ratio could overflow first."""
        return logps.masked_fill(~completion_mask, 0) if self._scored else logps


class Parity:
    def __init__(self, trainer: Any, settings: Settings, events: EventLog, server_dtypes: list[str]) -> None:
        self._trainer, self._settings, self._events = trainer, settings, events
        args, config = trainer.args, trainer.request_config
        options = {name: getattr(config, name) for name in Sampler.__dataclass_fields__}
        self._sampler = Sampler(**{name: value for name, value in options.items() if value is not None})
        dtypes = {str(trainer.model.model_info.torch_dtype), *server_dtypes}
        exact = dtypes == {"torch.float32"} and not (args.bf16 or args.fp16)
        # vLLM has no such noise, and the gap from it grows with the adapter.
        noisy = has_dropout(_policy_of(trainer.model)) or args.neftune_noise_alpha
        limit = settings.drift_limit or (FP32_LIMIT if exact and not noisy else HALF_PRECISION_LIMIT)
        # async_generate samples from the last step's weights on purpose.
        self._alarm = None if args.async_generate else DriftAlarm(limit, settings.drift_patience)
        self._measures = trainer.use_fast_infer and settings.drift_alarm and self._can_measure()
        self._probes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._awaited: set[int] = set()  # the batches that the policy has yet to score
        self._logps: dict[int, torch.Tensor] = {}
        self._rollout: tuple[list[list[OmniSample]], list[Any]] | None = None

    def _can_measure(self) -> bool:
        trainer = self._trainer
        obstacle = None
        if trainer.request_config.structured_outputs_regex:
            obstacle = "--structured_outputs_regex"
        elif self._sampler.reshapes and (
            trainer.template.sequence_parallel_size > 1 or trainer.enable_server_multi_turn
        ):
            obstacle = "a penalty, top-k or top-p together with sequence parallelism or a server-side scheduler"
        if obstacle:
            logger.warning(f"The drift alarm is off: the trainer cannot reproduce vLLM's log-probs with {obstacle}.")
        return obstacle is None

    def probing(self, model: Any, batch: Any) -> contextlib.AbstractContextManager[None]:
        """During the policy's first pass over a batch, keep the logits of a few completion tokens."""
        if not (self._measures and self._sampler.reshapes and self._is_first_pass(batch)):
            return contextlib.nullcontext()
        places = batch.completion_mask.nonzero()
        count = min(len(places), max(4, _PROBED_TOKENS // self._trainer.args.steps_per_generation))
        places = places[torch.linspace(0, len(places) - 1, count).long()]
        rows, columns = places.unbind(1)
        if packing := plan_of(batch).packing:
            rows, columns = packing.locate(batch.completion_mask, places)
        else:
            if self._trainer.template.padding_free:  # the mask's rows are right-aligned pieces of one packed row
                rows, columns = (
                    torch.zeros_like(rows),
                    columns + batch.seq_lengths.cumsum(0)[rows] - batch.logits_to_keep,
                )
            columns = columns - batch.logits_to_keep - 1

        def keep(output: Any) -> None:
            self._probes[id(batch)] = places, output.logits.detach()[rows, columns]

        return on_output(model, keep)

    def _is_first_pass(self, batch: Any) -> bool:
        return id(batch) in self._awaited if plan_of(batch).skips_old_pass else batch.old_per_token_logps is None

    def check(self, chunks: list[list[OmniSample]], batches: list[Any]) -> None:
        """`chunks` are the encoded samples of each micro-batch."""
        if self._settings.token_check:
            raise_together(next(filter(None, (self._compare_tokens(s) for chunk in chunks for s in chunk)), None))
        if not self._measures:
            return
        if plan_of(batches[0]).skips_old_pass:
            self._rollout, self._awaited = (chunks, batches), set(map(id, batches))
        else:
            self._logps = {id(batch): batch.old_per_token_logps for batch in batches}
            self._check_drift(chunks, batches)

    def scored(self, batch: Any, logps: torch.Tensor) -> None:
        """Without an old-policy pass the training pass serves. It still ends before the optimizer's step."""
        if self._rollout is None or id(batch) not in self._awaited:
            return
        self._awaited.remove(id(batch))
        self._logps[id(batch)] = logps.detach()
        if not self._awaited:
            rollout, self._rollout = self._rollout, None
            self._check_drift(*rollout)

    def _compare_tokens(self, sample: OmniSample) -> ParityError | None:
        if sample.rollout_prompt_ids is None:
            return None
        template = self._trainer.template
        spell = template.tokenizer.convert_ids_to_tokens
        ours = sample.encoded["input_ids"]
        where = first_difference(ours, sample.rollout_prompt_ids, sample.response_token_ids, lambda t: spell(max(t, 0)))
        if where is None:
            return None
        row = sample.as_row()
        if family_of(template) is None and media_of(row):  # some models expand their media only inside the forward pass
            logger.warning_once(
                f"vLLM and the trainer have different tokens for {describe(row)}: {where}", hash_id="omni"
            )
            return None
        return ParityError(
            f"vLLM and the trainer have different tokens for {describe(row)}: {where}\n"
            "Give both sides the same --template, --system, media settings and files."
        )

    def _check_drift(self, chunks: list[list[OmniSample]], batches: list[Any]) -> None:
        total, count, worst = 0.0, 0, (-1.0, "")
        for chunk, batch in zip(chunks, batches, strict=True):
            probe, logps = self._probes.pop(id(batch), None), self._logps.pop(id(batch))
            for sample in chunk:  # a NaN from vLLM arrives as None, for which ms-swift drops the whole batch's
                if any(None in turn for turn in sample.rollout_logprobs):
                    total, count, worst = math.nan, count + 1, (math.inf, describe(sample.as_row()))
            if batch.rollout_per_token_logps is None or not batch.completion_mask.any():
                continue
            rows, columns = (batch.completion_mask.nonzero() if probe is None else probe[0]).unbind(1)
            ours = logps[rows, columns] if probe is None else self._resampled(chunk, batch, *probe)
            gaps = (ours.float() - batch.rollout_per_token_logps[rows, columns]).abs()
            total, count = total + gaps.sum().item(), count + len(gaps)
            gaps = gaps.nan_to_num(math.inf)
            worst = max(worst, (gaps.max().item(), describe(chunk[int(rows[gaps.argmax()])].as_row())))
        totals, counts, worsts = zip(*gather_object([(total, count, worst)]), strict=True)
        if not sum(counts):
            return
        gap = sum(totals) / sum(counts)
        self._trainer.record_metrics({"omni/logprob_gap": gap})
        if self._alarm and (warning := self._alarm.observe(gap, max(worsts)[1])):
            logger.warning(warning)
            finite = gap if math.isfinite(gap) else None  # JSON has no NaN
            self._events.record("drift", step=self._trainer.state.global_step, gap=finite, row=max(worsts)[1])

    def _resampled(
        self, chunk: list[OmniSample], batch: Any, places: torch.Tensor, logits: torch.Tensor
    ) -> torch.Tensor:
        """The trainer's log-probs after vLLM's penalty and cuts."""
        ordinals = (batch.completion_mask.cumsum(1) - 1)[places[:, 0], places[:, 1]].tolist()
        labelled = [[i for i, label in enumerate(s.encoded["labels"]) if label != -100] for s in chunk]
        histories, tokens = [], []
        for row, ordinal in zip(places[:, 0].tolist(), ordinals, strict=True):
            ids, at = chunk[row].encoded["input_ids"], labelled[row][ordinal]
            histories.append(ids[:at])
            tokens.append(ids[at])
        return self._sampler.log_probs(logits, histories, torch.tensor(tokens, device=logits.device))
