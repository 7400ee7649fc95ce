"""Keeps whole groups for `omni-grpo report`. It works on rank 0 alone, from completions that are gathered already."""

import base64
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.media import reading
from swift_omni_grpo.media.job import Source
from swift_omni_grpo.records import OmniSample, ToolCall
from swift_omni_grpo.rollout.sample_file import SampleFile
from swift_omni_grpo.utils.events import finite
from swift_omni_grpo.utils.rows import media_of
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import shorten

if TYPE_CHECKING:
    from swift.template import Template

Completion = tuple[str, list[float], float, list[dict[str, Any]]]  # its text, rewards, advantage and `tool_turns`
_TEXT = 6000  # characters
_MESSAGES = 8
_MEDIA = 8
_INLINE = 128_000  # bytes of one piece of media that has no file


class SampleLog:
    """Records one group of each training rollout in `samples.jsonl`."""

    def __init__(self, backend: Backend, reward_names: list[str]) -> None:
        self._backend, self._names, self._file = backend, reward_names, SampleFile(backend.events.folder)

    def keep(self, sample: OmniSample, completions: Iterable[Completion], max_steps: int) -> None:
        """Record a training rollout's first group. Rank 0's first `sample` is in it, wherever the others are."""
        backend = self._backend
        if not (backend.settings.keep_samples and backend.rank == 0 and backend.training and backend.whole_groups):
            return
        group = _group(backend.template, sample, self._names, itertools.islice(completions, backend.group_size))
        try:
            self._file.write(backend.step + 1, max_steps, group)
        except OSError as error:
            logger.warning_once(
                f"{self._file.path} cannot be written ({error.strerror}), so the report will lack samples. "
                "Training goes on.",
                hash_id="omni-samples",
            )


def _group(
    template: "Template", sample: OmniSample, names: list[str], completions: Iterable[Completion]
) -> dict[str, Any]:
    row, solution = sample.as_row(), sample.extra.get("solution")
    if isinstance(solution, list) and len(solution) == 1:  # in a column that allows alternatives
        solution = solution[0]
    return {
        "prompt": [
            {"role": message["role"], "content": shorten(message["content"], _TEXT)}
            for message in row["messages"][-_MESSAGES:]
        ],
        "solution": None if solution is None else shorten(solution, _TEXT),
        "media": list(_media(template, row))[:_MEDIA],
        "reward_names": list(names),
        "completions": [
            {"text": shorten(text, _TEXT), "rewards": list(map(finite, rewards)), "advantage": finite(advantage)}
            | ({"turns": turns} if turns else {})
            for text, rewards, advantage, turns in completions
        ],
    }


def tool_turns(template: "Template", sample: OmniSample) -> list[dict[str, Any]]:
    """Return a record of each turn before a sample's answer: its text, and the results of the tools that it called."""
    if not (calls := sample.tool_calls):
        return []
    prompt = sample.as_row()
    fetched = {kind: iter(getattr(sample, f"{kind}s")[len(prompt[f"{kind}s"]) :]) for c in calls for kind in c.media}

    def result(call: ToolCall) -> dict[str, Any]:
        rows = ({"messages": [], f"{kind}s": [next(fetched[kind])]} for kind in call.media)
        media = [record for row in rows for record in _media(template, row)][:_MEDIA]
        return {"tool": call.name, "outcome": call.outcome, "text": shorten(call.result, _TEXT), "media": media}

    return [
        {
            "text": shorten(template.safe_decode(sample.response_token_ids[turn - 1]), _TEXT),
            "results": list(map(result, own)),
        }
        for turn, own in itertools.groupby(calls, lambda call: call.turn)
    ]


def _media(template: "Template", row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a record of each of the row's media.

    With the media engine it is the decoding job, from which the report gets the very same frames and audio. Otherwise
    it names only the files.
    """
    if reading.reads_for(template):
        for job in reading.jobs_of_row(template, row):
            yield {"kind": job.kind, "sources": _stored(job.sources), "options": job.options}
        return
    for kind in ("image", "audio", "video"):
        for item in row.get(f"{kind}s") or []:
            is_list = isinstance(item, list | tuple)
            names = media_of({"images": item if is_list else [item]})
            root = os.environ.get("ROOT_IMAGE_DIR", "")
            sources = [Source(name if Source(name).is_url else os.path.join(root, name)) for name in names]
            inline = any(name.startswith(("<", "data:")) for name in names)
            yield {"kind": "frames" if is_list else kind, "sources": [] if inline else _stored(sources)}


def _stored(sources: Sequence[Source]) -> list[dict[str, str]]:
    if sum(len(source.content or b"") for source in sources) > _INLINE:
        return []
    return [
        {"content": base64.b64encode(source.content or b"").decode()}
        if source.location is None
        else {"location": source.location if source.is_url else os.path.abspath(source.location)}
        for source in sources
    ]
