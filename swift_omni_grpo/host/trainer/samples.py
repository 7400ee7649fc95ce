"""Keeps whole groups for `omni-grpo report`. It works on rank 0 alone, from what ms-swift has gathered already."""

import base64
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from swift.utils import get_logger

from swift_omni_grpo.host import media
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.media.job import Source
from swift_omni_grpo.rollout.sample_file import SampleFile, shorten
from swift_omni_grpo.utils.rows import media_of

logger = get_logger()
_TEXT = 6000  # characters
_MESSAGES = 8
_MEDIA = 8
_INLINE = 128_000  # bytes of one piece of media that has no file
_files: "weakref.WeakKeyDictionary[Any, SampleFile]" = weakref.WeakKeyDictionary()


def keep_group(trainer: Any, samples: list[OmniSample]) -> None:
    """Record a training rollout's first group. Call it after ms-swift's `_log_rollout`."""
    if not (trainer.settings.keep_samples and trainer.accelerator.is_main_process and trainer.model.training):
        return
    if trainer.dynamic_num_samples:  # then a group is no fixed slice of the batch
        return
    if (file := _files.get(trainer)) is None:
        file = _files[trainer] = SampleFile(trainer.events.folder)
    try:
        file.write(trainer.state.global_step + 1, trainer.state.max_steps, _first_group(trainer, samples[0]))
    except OSError as error:
        logger.warning_once(
            f"{file.path} cannot be written ({error.strerror}), so the report will lack samples. Training goes on.",
            hash_id="omni-samples",
        )


def _first_group(trainer: Any, sample: OmniSample) -> dict[str, Any]:
    """Rank 0's samples lead the gathered batch, so its first is in this group, wherever the others are."""
    batch, size, row = len(trainer._rewards_per_func), trainer.num_generations, sample.as_row()
    texts, advantages = (list(trainer._logs[name])[-batch:][:size] for name in ("completion", "advantages"))
    scores = trainer._rewards_per_func[:size].tolist()
    solution = sample.extra.get("solution")
    if isinstance(solution, list) and len(solution) == 1:  # in a column that allows alternatives
        solution = solution[0]
    return {
        "prompt": [
            {"role": message["role"], "content": shorten(message["content"], _TEXT)}
            for message in row["messages"][-_MESSAGES:]
        ],
        "solution": None if solution is None else shorten(solution, _TEXT),
        "media": list(_media(trainer.template, row))[:_MEDIA],
        "reward_names": list(trainer.reward_func_names),
        "completions": [
            {"text": shorten(text, _TEXT), "rewards": list(map(_finite, rewards)), "advantage": _finite(advantage)}
            for text, rewards, advantage in zip(texts, scores, advantages, strict=False)
        ],
    }


def _media(template: Any, row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The media engine's own jobs, from which the report gets the very frames and sound. Else just the files."""
    if media.reads_for(template):
        for job in media.jobs_of_row(template, row):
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


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
