"""Replaces the whole group of a prompt that got no completion, on all ranks together."""

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from swift.utils import remove_response

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import DataError, MediaError
from swift_omni_grpo.media.gate import MediaGate
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rollout.replacement import Replacements
from swift_omni_grpo.utils.rows import RowFailure, describe, media_of, prompt_key
from swift_omni_grpo.utils.upstream import logger

if TYPE_CHECKING:
    from datasets import Dataset

_ROUNDS = 100
Generate = Callable[[list[OmniSample]], list[OmniSample]]


class Groups:
    """Finds a rollout's failed groups. In training it replaces them, and in an evaluation marks them unanswered."""

    def __init__(self, backend: Backend, media: MediaGate) -> None:
        self._backend, self._media = backend, media
        self.replacements = Replacements(backend.dataset, backend.args.seed, backend.settings.max_replaced)
        self._lost = 0

    def with_readable_media(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Return the samples before a rollout, with the groups whose media cannot be read replaced."""
        return self.settle(self._media.screen(samples), None)

    def finish(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Log how many groups a rollout lost, and discard any answer to an evaluation row's dummy prompt."""
        lost, self._lost = self._lost, 0
        self._backend.log({"omni/replaced_groups" if self._backend.training else "omni/failed_groups": lost})
        return [self._unanswered(sample) if sample.unanswered else sample for sample in samples]

    def settle(self, samples: list[OmniSample], generate: Generate | None) -> list[OmniSample]:
        """Retry or replace failed samples until none is left, and return all samples. Finished groups are kept."""
        backend, samples = self._backend, list(samples)
        training, size = backend.training, backend.group_size
        open_groups = None
        for _ in range(_ROUNDS):
            backend.stop_if_preempted()
            reports, first = self._gather([self._report(sample) for sample in samples])
            groups = [reports[start : start + size] for start in range(0, len(reports), size)]
            new_rows = {}
            for index in range(len(groups)) if open_groups is None else open_groups:
                bad = next((report for report in groups[index] if report and report[0].kind != "server"), None)
                if bad:
                    self._note(*bad, training=training)
                    new_rows[index] = self.replacements.draw() if training else None
                elif training and generate and not any(groups[index]):
                    self.replacements.served()
            self._media.quarantine.enforce_budget()
            self._lost += len(new_rows)
            open_groups = [index for index, group in enumerate(groups) if any(group)]
            if not open_groups:
                return samples
            again = []
            for local, sample in enumerate(samples):
                index = (first + local) // size
                if index in new_rows and not training:
                    samples[local] = self._unanswered(sample)
                elif index in new_rows:
                    samples[local] = OmniSample.from_row(new_rows[index])
                    again.append(local)
                elif sample.rollout_failure:
                    sample.rollout_failure = None
                    again.append(local)
            self._redo(samples, again, generate)
        failure, _, row, _ = next(filter(None, reports))
        raise DataError(
            f"No usable row was found in {_ROUNDS} draws. The last was {row}: {failure.reason}. "
            "Check the media root (the working folder, or ROOT_IMAGE_DIR)."
        )

    def _redo(self, samples: list[OmniSample], places: list[int], generate: Generate | None) -> None:
        """Screen the media of the samples at `places`, and generate them again. Collective, even with no places."""
        self._media.screen([samples[place] for place in places])
        if generate is None:
            return
        # All samples, because ms-swift skips its gather on a rank that has none.
        prepared = self._backend.with_ids(deepcopy(samples))
        for sample, clone in zip(samples, prepared, strict=True):
            sample.prompt_id = clone.prompt_id
        places = [place for place in places if not samples[place].rollout_failure]
        for place, sample in zip(places, generate([prepared[place] for place in places]), strict=True):
            samples[place] = sample

    def drop_unencodable(self, rows: list[dict[str, Any]], strip_response: bool) -> list[dict[str, Any]]:
        """Replace each group that cannot be encoded, for --truncation_strategy delete.

        Stock ms-swift replaces single rows, which mixes prompts inside a group.
        """
        rows, size = list(rows), self._backend.group_size
        problems: dict[str, str | None] = {}
        for _ in range(_ROUNDS):
            for row in rows:
                if strip_response:
                    remove_response(row["messages"])
                if (key := prompt_key(row)) not in problems:
                    problems[key] = self._encoding_problem(row)
            reports, first = self._gather([problems[prompt_key(row)] for row in rows])
            bad = {index // size: report for index, report in enumerate(reports) if report}
            if not bad:
                return rows
            for group, report in bad.items():
                logger.info(f"Deleted, as --truncation_strategy asks: {report}")
                new = dict(self.replacements.draw())
                rows = [deepcopy(new) if at // size == group else row for at, row in enumerate(rows, first)]
        raise DataError(f"No usable row was found in {_ROUNDS} draws. The last was {report} Raise --max_length.")

    def without_unencodable(self, rows: "Dataset") -> Any:
        """Return the evaluation rows that can be encoded, for --truncation_strategy delete.

        Stock ms-swift scores a training row in the place of one that cannot.
        """
        ranks, rank = self._backend.world_size, self._backend.rank
        prompts = ((at, OmniSample.from_row(rows[at]).as_row()) for at in range(rank, len(rows), ranks))
        problems = dict(
            self._backend.gather([(at, problem) for at, row in prompts if (problem := self._encoding_problem(row))])
        )
        for problem in problems.values():
            logger.warning(f"Left out of the evaluation, as --truncation_strategy asks: {problem}")
            self._backend.events.record("left_out", step=0, cause=problem)
        if problems and len(problems) == len(rows):
            raise DataError(f"No evaluation row can be encoded. The last was {problem} Raise --max_length.")
        return rows.select([at for at in range(len(rows)) if at not in problems]) if problems else rows

    def _encoding_problem(self, row: dict[str, Any]) -> str | None:
        try:
            self._backend.template.encode(row)
        except MediaError:
            return None  # quarantined next, by name
        except Exception as error:  # the flag deletes whatever fails to encode
            return f"{describe(row)}: {error}"
        return None

    def _gather(self, local: list[Any]) -> tuple[list[Any], int]:
        """Return all ranks' items in order, and the index at which this rank's begin."""
        ranks = self._backend.gather([local])
        return [item for rank in ranks for item in rank], sum(map(len, ranks[: self._backend.rank]))

    @staticmethod
    def _report(sample: OmniSample) -> tuple[RowFailure, str, str, list[str]] | None:
        if sample.rollout_failure is None:
            return None
        row = sample.as_row()
        # A known prompt is not asked again. One that fails before it is asked may not even make a request.
        key = prompt_key(vars(sample.to_infer_request()) if sample.request_id else row)
        return sample.rollout_failure, key, describe(row), media_of(row)

    def _note(self, failure: RowFailure, key: str, row: str, media: list[str], *, training: bool) -> None:
        if failure.kind == "refused":
            raise DataError(f"vLLM cannot serve {row}: {failure.reason}")
        outcome = "Its group is replaced" if training else "It counts as unanswered"
        step = self._backend.step
        if failure.kind == "media":
            quarantine = self._media.quarantine
            for file, identity, use, reason in failure.files:
                if quarantine.add(MediaError(file, reason), identity, row, step, use, counts=training):
                    logger.warning(f"Quarantined {file}, of {row}: {reason}. {outcome}.")
        elif not training or self.replacements.failed(key, row, failure):
            logger.warning(f"In phase rollout, {row} got no completion: {failure.reason}. {outcome}.")
            event = "replaced" if training else "unanswered"
            self._backend.events.record(event, step=step, kind=failure.kind, row=row, media=media, cause=failure.reason)

    def _unanswered(self, sample: OmniSample) -> OmniSample:
        """Return a sample with an empty answer to a dummy prompt, which is scored against the row's own columns."""
        return OmniSample(
            messages=[{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}],
            extra=sample.extra,
            request_id=sample.request_id,
            response_token_ids=[self._backend.template.tokenizer.eos_token_id],
            finish_reason="stop",
            unanswered=True,
        )
