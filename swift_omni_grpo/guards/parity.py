"""Checks on every turn of every rollout that vLLM and the trainer have equal tokens and equal log-probs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ParityError
from swift_omni_grpo.guards.mismatch import Gaps, MismatchAlarm
from swift_omni_grpo.guards.sampler import Sampler
from swift_omni_grpo.guards.tokens import Alignment, first_difference
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import MicroBatch, OmniSample
from swift_omni_grpo.utils.events import finite
from swift_omni_grpo.utils.rows import describe, media_of
from swift_omni_grpo.utils.upstream import logger

if TYPE_CHECKING:
    from swift.infer_engine import RequestConfig

_PROBED_TOKENS = 256  # a rank and rollout, where the sampler's cuts must be redone on whole rows of logits
_UNSAMPLED = (
    "The loss covers tokens that vLLM did not sample, so their log-probs go unchecked: the end marker that ms-swift "
    "adds to a cut turn, a row's earlier answers, or a scheduler's text with a loss mask of 1."
)
_UNPROBED = "Log-probs go unchecked: a penalty, top-k or top-p, with a scheduler that splits a trajectory into samples."
_NOT_FRESH = (
    "A rollout's log-probs go unchecked: --async_generate needs fresh samples for that, and the scheduler splits them, "
    "or vLLM gave none."
)
_REWRITTEN = "A turn's tokens go unchecked: the scheduler has dropped or rewritten that answer."
_SAME_INPUTS = "Give both sides the same --template, --system, media settings and files."
_SAME_TURNS = (
    "A scheduler that adds media must return all of the row's in rollout_infos, and may not change earlier turns. "
    "If yours must, set OMNI_GRPO_TOKEN_CHECK=false."
)


class Parity:
    """Runs the token check and the train-inference mismatch check for one trainer."""

    def __init__(
        self, backend: Backend, config: "RequestConfig", batches: int, *, in_fp32: bool, whole_logits: bool
    ) -> None:
        """Set the checks up for the rollout's sampling `config`.

        `batches` is the number of micro-batches that a rank makes of a rollout. `whole_logits` says whether a pass can
        return full rows of logits, which are needed to redo vLLM's penalty, top-k and top-p.
        """
        self._backend, settings, args = backend, backend.settings, backend.args
        options = {name: getattr(config, name) for name in Sampler.__dataclass_fields__}
        self._sampler = Sampler(**{name: value for name, value in options.items() if value is not None})
        self._alarm = MismatchAlarm(in_fp32, settings.drift_limit, settings.drift_patience)
        self._obstacle = None
        if config.structured_outputs_regex:
            self._obstacle = "--structured_outputs_regex"
        elif self._sampler.reshapes and not whole_logits:
            self._obstacle = "a penalty, top-k or top-p together with a split sequence"
        self.can_measure = args.use_vllm and settings.drift_alarm and not self._obstacle
        self._is_fresh = False
        self._probed = max(4, _PROBED_TOKENS // batches)
        self._unchecked: Sequence[MicroBatch] = ()
        self._pending: Sequence[MicroBatch] = ()
        self._warned: set[str] = set()

    @property
    def _measures(self) -> bool:
        """Return whether log-probs are compared now. Those of a stale rollout differ by design."""
        return self.can_measure and (self._is_fresh or not (self._backend.is_async and self._backend.training))

    @contextlib.contextmanager
    def on_fresh_samples(self) -> Iterator[None]:
        """Compare log-probs within this context under --async_generate too."""
        self._is_fresh = True
        try:
            yield
        finally:
            self._is_fresh = False

    def lacks_fresh_samples(self) -> None:
        """Report a rollout under --async_generate for which there are no fresh samples to check."""
        self._backend.log({"omni/unchecked_tokens": 1.0})
        self._warn_once("fresh", _NOT_FRESH)

    @property
    def wants_full_sync(self) -> bool:
        return self._alarm.wants_full_sync

    @property
    def wants_perturbed(self) -> bool:
        """Return whether this rollout's batches need `perturbed_logps`. All ranks get the same answer."""
        floor = self._alarm.floor
        return bool(self._measures and self._backend.training and floor and floor.wants_perturbed)

    def places_to_probe(self, batch: MicroBatch) -> torch.Tensor | None:
        """Return the completion tokens whose full logits this pass must keep, or None.

        The shape is (tokens, 2), with a row and a column for each.
        """
        if not (self._measures and self._sampler.reshapes and batch.awaits_policy and self._backend.whole_groups):
            return None
        places = batch.computed_mask.nonzero()
        count = min(len(places), self._probed)
        return places[torch.linspace(0, len(places) - 1, count).long()]

    def check(self, batches: Sequence[MicroBatch], without_dropout: Callable[[], None] | None = None) -> None:
        """Check a rollout's tokens and log-probs. All ranks must call it.

        Without an old-policy pass, the log-probs are checked after the training pass, which also ends before the
        update. `without_dropout` scores the batches again, for a model that has dropout.
        """
        self._check_tokens(batches)
        self._unchecked = batches if self._measures else ()
        self._check_once_scored(without_dropout)

    def check_scored(self, batches: Sequence[MicroBatch]) -> None:
        """Check a rollout under Megatron, where only a pipeline's last stage has log-probs. All ranks must call it.

        Without an old-policy pass, the log-probs wait for `check_pending`.
        """
        self._check_tokens(batches)
        if self._measures:
            self._pending = batches
            if any(self._backend.gather([not any(batch.awaits_policy for batch in batches)])):
                self.check_pending()

    def check_pending(self) -> None:
        """Check the log-probs that `check_scored` has left for the training pass. All ranks must call it."""
        batches, self._pending = self._pending, ()
        if batches:
            self._check_mismatch(batches)

    def scored(self, batch: MicroBatch, logps: torch.Tensor | None) -> None:
        """Take the log-probs of a pass of the policy, as (rows, tokens), if it is the first over this batch."""
        if not (self._backend.args.use_vllm and batch.awaits_policy and logps is not None):
            return
        batch.policy_logps = logps.detach()
        if batch.rollout_per_token_logps is None:
            batch.rollout_per_token_logps = _sampler_logps(batch, batch.policy_logps)
        self._check_once_scored()

    def _check_once_scored(self, without_dropout: Callable[[], None] | None = None) -> None:
        if self._unchecked and not any(batch.awaits_policy for batch in self._unchecked):
            batches, self._unchecked = self._unchecked, ()
            self._check_mismatch(batches, without_dropout)

    def _check_tokens(self, batches: Sequence[MicroBatch]) -> None:
        backend, samples = self._backend, [sample for batch in batches for sample in batch.samples]
        if backend.settings.token_check:
            found = [one for sample in samples if not sample.unanswered for one in self._compare_tokens(sample)]
            first = next((one for one in found if isinstance(one, ParityError)), None)
            backend.raise_together(first)
            causes = backend.gather([str(one) for one in found])
            backend.log({"omni/unchecked_turns": len(causes)})
            if causes:
                self._warn_once("turns", causes[0])
        if self._obstacle and backend.settings.drift_alarm:
            backend.log({"omni/unchecked_tokens": 1.0})
            message = f"The mismatch check is off: the trainer cannot reproduce vLLM's log-probs with {self._obstacle}."
            self._warn_once("alarm", message)

    def _compare_tokens(self, sample: OmniSample) -> list[ParityError | str]:
        """Return an error for each turn whose tokens differ, and a reason for each that cannot be compared."""
        template, ours, turns = self._backend.template, list(sample.encoded["input_ids"]), sample.vllm_turns
        aligned, row = _aligned(sample) if sample.by_scheduler else None, sample.as_row()
        found: list[ParityError | str] = [_REWRITTEN] * len(aligned.absent) if aligned else []

        def spell(token: int) -> str:
            return template.tokenizer.convert_ids_to_tokens(max(token, 0))

        for number in aligned.misplaced if aligned else range(1, len(turns) + 1):
            if where := first_difference(ours, turns[number - 1], spell):
                problem = f"vLLM and the trainer have different tokens for {_name(sample, number)}: {where}"
                if not spec_of(template).fits_vllm and media_of(row):
                    found.append(f"Tokens go unchecked, as this model may expand media in another way. {problem}")
                else:
                    found.append(ParityError(f"{problem}\n{_SAME_INPUTS}" + (f" {_SAME_TURNS}" if aligned else "")))
        return found

    def _check_mismatch(self, batches: Sequence[MicroBatch], without_dropout: Callable[[], None] | None = None) -> None:
        backend, alarm, gaps = self._backend, self._alarm, self._all_gaps(batches)
        # Dropout only widens a gap, so one that is under the limit even so needs no second pass.
        is_over = gaps.count and backend.training and gaps.mean > alarm.limit_for(gaps)
        if without_dropout and (gaps.perturbed_count or is_over):
            for batch in batches:
                batch.policy_logps = None
            without_dropout()
            gaps = self._all_gaps(batches)
        if gaps.trained:
            backend.log({"omni/unchecked_tokens": gaps.unchecked / gaps.trained})
        if gaps.unchecked:
            unprobed = self._sampler.reshapes and not backend.whole_groups
            self._warn_once("tokens", _UNPROBED if unprobed else _UNSAMPLED)
        if not gaps.count:
            return
        backend.log({"omni/logprob_gap": gaps.mean, "omni/logprob_gap_max": gaps.worst[0]})
        backend.log({"omni/drift_limit": alarm.limit_for(gaps) if backend.training else alarm.highest(gaps)})
        if warning := alarm.observe(gaps) if backend.training else alarm.observe_evaluation(gaps):
            logger.warning(warning)
            backend.events.record("drift", step=backend.step, gap=finite(gaps.mean), row=gaps.worst[1])

    def _all_gaps(self, batches: Sequence[MicroBatch]) -> Gaps:
        return sum(self._backend.gather([sum(map(self._gaps_of, batches), Gaps())]), Gaps())

    def _gaps_of(self, batch: MicroBatch) -> Gaps:
        samples, logps, probe, batch.probe = batch.samples, batch.policy_logps, batch.probe, None
        if logps is None:  # a pipeline's earlier stage
            return Gaps()
        aligned = [None if sample.unanswered else _aligned(sample) for sample in samples]
        trained = sum(len(one.trained) for one in aligned if one)
        if self._sampler.reshapes and probe is None and batch.computed_mask.any():
            return Gaps(trained=trained, unchecked=trained)
        counts = Gaps(
            trained=trained, unchecked=sum(at not in one.sampled for one in aligned if one for at in one.trained)
        )
        if batch.perturbed_logps is not None:
            apart = (logps.float() - batch.perturbed_logps)[batch.computed_mask].abs()
            counts += Gaps(perturbed_count=len(apart), perturbed_total=apart.sum().item())
        rows, columns = (batch.computed_mask.nonzero() if probe is None else probe[0]).unbind(1)
        # However the rows are packed or padded, the mask and the labels list a row's tokens in one order.
        ordinals = (batch.completion_mask.cumsum(1) - 1)[rows, columns]
        kept, places, reported = [], [], []
        for index, (row, ordinal) in enumerate(zip(rows.tolist(), ordinals.tolist(), strict=True)):
            if (one := aligned[row]) and (at := one.trained[ordinal]) in one.sampled:
                kept.append(index)
                places.append((row, at))
                reported.append(one.sampled[at])
        if not kept:
            return counts
        if probe is None:
            ours = logps[rows, columns][kept]
        else:
            sequences = [samples[row].encoded["input_ids"][: at + 1] for row, at in places]
            ours = self._sampler.log_probs(probe[1][kept], sequences)
        theirs = torch.tensor([-math.inf if logp is None else logp for _, logp in reported])  # a NaN arrives as None
        return counts + Gaps.between(ours.float().cpu(), theirs, lambda i: _name(samples[places[i][0]], reported[i][0]))

    def _warn_once(self, check: str, message: str) -> None:
        if check not in self._warned:
            self._warned.add(check)
            logger.warning(message)
            self._backend.events.record("warning", step=self._backend.step, kind="unchecked", message=message)


def _aligned(sample: OmniSample) -> Alignment:
    return Alignment(list(sample.encoded["input_ids"]), sample.encoded["labels"], sample.vllm_turns)


def _sampler_logps(batch: MicroBatch, own: torch.Tensor) -> torch.Tensor:
    """Return vLLM's log-probs as (rows, tokens), with the policy's `own` for each token that vLLM did not sample.

    Such a token then has an importance weight of 1. ms-swift would leave its whole micro-batch uncorrected.
    """
    aligned = [_aligned(sample) for sample in batch.samples]
    reported = [one.sampled.get(at, (0, None))[1] for one in aligned for at in one.trained]
    logps = own.float().clone()
    # However the rows are packed or padded, the mask and the labels list the completions' tokens in one order.
    theirs = logps.new_tensor([math.nan if logp is None else logp for logp in reported])
    logps[batch.completion_mask] = torch.where(theirs.isnan(), logps[batch.completion_mask], theirs)
    return logps


def _name(sample: OmniSample, turn: int) -> str:
    return (f"turn {turn} of " if len(sample.vllm_turns) > 1 else "") + describe(sample.as_row())
