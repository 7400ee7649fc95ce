"""Chooses the sample groups to show: the plugin's own, or else those of ms-swift's completions.jsonl."""

import base64
import mimetypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media import settings as stored_media
from swift_omni_grpo.media.job import Job, Source
from swift_omni_grpo.models import spec_named
from swift_omni_grpo.tools.report.previews import Preview
from swift_omni_grpo.tools.report.records import Record, integer, listed, number, parse, spread
from swift_omni_grpo.tools.report.stored_run import Run
from swift_omni_grpo.utils.wording import shorten

_TEXT = 6100  # just over what the trainer keeps
_COMPLETIONS = 32
_REWARDS = 8
_MEDIA = 4
_NOT_REWARDS = ("step", "prompt", "completion", "advantages", "solution", "media", "entropy", "num_turns")
# How media is read where the run has not said.
_PLAIN: Record = {
    "constants": {"FPS": 2.0, "FPS_MAX_FRAMES": 6, "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 128},
    "request": {}, "patch_size": 16, "rate": 16000, "backend": "pyav",
    "max_bytes": 20 * 10**9, "max_pixels": 150 * 10**6, "max_seconds": 4 * 3600,
}  # fmt: skip


@dataclass(frozen=True)
class Completion:
    text: str
    rewards: list[float | None]
    advantage: float | None


@dataclass(frozen=True)
class Group:
    step: int
    prompt: list[tuple[str, str]]
    solution: str | None
    media: list[Preview]
    reward_names: list[str]
    completions: list[Completion]
    left_out: int  # completions and media


def groups_of(run: Run, most: int) -> list[Group]:
    """Return at most `most` sample groups, spread over the run. A damaged one gets a note in `run.notes`."""
    chosen = [run.samples[index] for index in spread(len(run.samples), most)] or list(_logged(run, most))
    groups = []
    for record in chosen:
        try:
            groups.append(_group(record, run))
        except (KeyError, TypeError, ValueError) as error:
            run.notes.append(f"The sample group of step {record['step']} is damaged ({shorten(repr(error), 100)}).")
    return groups


def _group(record: Record, run: Run) -> Group:
    names, completions, media = record["reward_names"][:_REWARDS], record["completions"], record["media"]
    return Group(
        record["step"],
        [(shorten(message["role"], 20), shorten(message["content"], _TEXT)) for message in record["prompt"][-8:]],
        None if record.get("solution") is None else shorten(record["solution"], _TEXT),
        [_preview(item, run) for item in media[:_MEDIA]],
        [shorten(name, 40) for name in names],
        [
            Completion(shorten(one["text"], _TEXT), [*map(number, one["rewards"][:_REWARDS])], number(one["advantage"]))
            for one in completions[:_COMPLETIONS]
        ],
        len(completions[_COMPLETIONS:]) + len(media[_MEDIA:]),
    )


def _preview(item: Record, run: Run) -> Preview:
    sources = tuple(
        Source(str(source["location"])) if "location" in source else Source(content=base64.b64decode(source["content"]))
        for source in item["sources"]
    )
    kind: Any = str(item["kind"])
    if "options" in item:
        return Preview(Job(kind, sources, dict(item["options"])), "as the model got it")
    if stored := _stored_settings(run):
        patch_size = spec_named(str(run.args.get("model_type"))).video_patch_size or 16
        rate = stored.get("SAMPLING_RATE") if kind == "audio" or stored.get("USE_AUDIO_IN_VIDEO") else None
        options = {"constants": stored, "patch_size": patch_size, "rate": rate}
        return Preview(Job(kind, sources, _PLAIN | options), "with the checkpoint's media settings")
    return Preview(Job(kind, sources, _PLAIN), "a preview, not the model's own input")


def _stored_settings(run: Run) -> Record | None:
    """Return the media settings in one of the run's checkpoints, if the plugin's media engine read its media."""
    path = next(run.folder.glob(f"checkpoint-*/{stored_media.FILE}"), None)
    try:
        stored = stored_media.load(path.parent) if path else None
    except ConfigError as error:
        run.notes.append(str(error))
        return None
    return stored if stored and "OMNI_GRPO_VIDEO_BACKEND" in stored else None


def _logged(run: Run, most: int) -> Iterator[Record]:
    """Yield sample groups from completions.jsonl, where each line is a table of one batch that begins with a group."""
    steps = set()
    for table in _tables(run.folder / "completions.jsonl", most):
        texts, step = listed(table.get("completion")), integer(_cell(table, "step", 0))
        if not texts or step is None or step in steps:
            continue
        steps.add(step)
        names = [name for name in table if name not in _NOT_REWARDS]
        yield {
            "step": step,
            "prompt": [{"role": "prompt", "content": _cell(table, "prompt", 0)}],
            "solution": _cell(table, "solution", 0),
            "media": [_file(str(name)) for name in listed(_cell(table, "media", 0))],
            "reward_names": names,
            "completions": [
                {
                    "text": text,
                    "rewards": [_cell(table, name, row) for name in names],
                    "advantage": _cell(table, "advantages", row),
                }
                for row, text in enumerate(texts[: integer(run.args.get("num_generations")) or 1])
            ],
        }


def _tables(path: Path, most: int) -> Iterator[Record]:
    """Yield at most `most` parsed lines from across a file, which may hold gigabytes."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        return
    with path.open("rb") as file:
        starts = [0]
        for line in file:
            if line.endswith(b"\n"):
                starts.append(starts[-1] + len(line))
        for index in spread(len(starts) - 1, most):
            file.seek(starts[index])
            yield parse(file.readline()) or {}


def _cell(table: Record, column: str, row: int) -> Any:
    return next(iter(listed(table.get(column))[row:]), None)


def _file(name: str) -> Record:
    kind = (mimetypes.guess_type(name)[0] or "video").partition("/")[0]
    sources = [] if name.startswith("<") else [{"location": name}]
    return {"kind": kind if kind in ("image", "audio") else "video", "sources": sources}
