"""Chooses the sample groups to show: the plugin's own, or else those of ms-swift's completions.jsonl."""

import base64
import itertools
import mimetypes
import os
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
_FETCHED = 8  # media from tools, in one group
_TURNS = 8
_NOT_REWARDS = ("step", "prompt", "completion", "advantages", "solution", "media", "entropy", "num_turns")
# How media is read where the run has not said.
_DEFAULT_OPTIONS: Record = {
    "constants": {"FPS": 2.0, "FPS_MAX_FRAMES": 6, "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 128},
    "request": {}, "patch_size": 16, "rate": 16000, "backend": "pyav",
    "max_bytes": 20 * 10**9, "max_pixels": 150 * 10**6, "max_seconds": 4 * 3600,
}  # fmt: skip


class Group:
    """One line of samples.jsonl, cut to a size that a page can hold."""

    def __init__(self, record: Record, run: Run) -> None:
        completions, media = record["completions"], record["media"]
        self.step = record["step"]
        self.prompt = [(shorten(one["role"], 20), shorten(one["content"], _TEXT)) for one in record["prompt"][-8:]]
        self.solution = None if record.get("solution") is None else shorten(record["solution"], _TEXT)
        self.media = [_preview(item, run) for item in media[:_MEDIA]]
        self.reward_names = [shorten(name, 40) for name in record["reward_names"][:_REWARDS]]
        self.previews, self.left_out = list(self.media), len(completions[_COMPLETIONS:]) + len(media[_MEDIA:])
        self.completions = [
            (shorten(one["text"], _TEXT), list(map(number, one["rewards"][:_REWARDS])), number(one["advantage"]))
            for one in completions[:_COMPLETIONS]
        ]
        self.turns = [
            [self._turn(turn, run) for turn in one.get("turns", [])[:_TURNS]] for one in completions[:_COMPLETIONS]
        ]

    def _turn(self, turn: Record, run: Run) -> tuple[str, list[tuple[str, bool, list[Preview]]]]:
        """Return a turn's text, and for each tool's result its text, whether the call worked, and its media."""
        results = []
        for result in turn["results"][:_TURNS]:
            new = [one for one in (_preview(item, run) for item in result["media"]) if one not in self.previews]
            shown = new[: max(_MEDIA + _FETCHED - len(self.previews), 0)]  # each span once, where it first comes
            self.previews, self.left_out = self.previews + shown, self.left_out + len(new) - len(shown)
            results.append((shorten(result["text"], _TEXT), result["outcome"] == "ok", shown))
        return shorten(turn["text"], _TEXT), results


def groups_of(run: Run, most: int) -> list[Group]:
    """Return at most `most` sample groups, spread over the run. A damaged one gets a note in `run.notes`."""
    groups = []
    for record in [run.samples[index] for index in spread(len(run.samples), most)] or _logged_groups(run, most):
        try:
            groups.append(Group(record, run))
        except (KeyError, TypeError, ValueError) as error:
            run.notes.append(f"The sample group of step {record['step']} is damaged ({shorten(repr(error), 100)}).")
    return groups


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
        return Preview(Job(kind, sources, _DEFAULT_OPTIONS | options), "with the checkpoint's media settings")
    return Preview(Job(kind, sources, _DEFAULT_OPTIONS), "a preview, not the model's own input")


def _stored_settings(run: Run) -> Record | None:
    """Return the media settings in one of the run's checkpoints, if the plugin's media engine read its media."""
    path = next(run.folder.glob(f"checkpoint-*/{stored_media.FILE}"), None)
    try:
        stored = stored_media.load(path.parent) if path else None
    except ConfigError as error:
        run.notes.append(str(error))
        return None
    return stored if stored and "OMNI_GRPO_VIDEO_BACKEND" in stored else None


def _logged_groups(run: Run, most: int) -> list[Record]:
    """Return groups from completions.jsonl, where each line is a table of one batch that begins with a group."""
    groups: dict[int, Record] = {}
    for table in _tables(run.folder / "completions.jsonl", most):
        rows = [dict(zip(table, cells, strict=True)) for cells in itertools.zip_longest(*map(listed, table.values()))]
        if not listed(table.get("completion")) or (step := integer(rows[0].get("step"))) is None or step in groups:
            continue
        names = [name for name in table if name not in _NOT_REWARDS]
        groups[step] = {
            "step": step,
            "prompt": [{"role": "prompt", "content": rows[0].get("prompt")}],
            "solution": rows[0].get("solution"),
            "media": [_file(str(name)) for name in listed(rows[0].get("media"))],
            "reward_names": names,
            "completions": [
                {"text": row["completion"], "rewards": list(map(row.get, names)), "advantage": row.get("advantages")}
                for row in rows[: integer(run.args.get("num_generations")) or 1]
            ],
        }
    return list(groups.values())


def _tables(path: Path, most: int) -> list[Record]:
    """Parse at most `most` lines from across a file, which may hold gigabytes."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        return []
    with path.open("rb") as file:
        chosen = spread(sum(line.endswith(b"\n") for line in file), most)
        file.seek(0)
        return [parse(line) or {} for index, line in enumerate(file) if index in chosen]


def _file(name: str) -> Record:
    kind = (mimetypes.guess_type(name)[0] or "video").partition("/")[0]
    sources = [] if name.startswith("<") else [{"location": name}]
    return {"kind": kind if kind in ("image", "audio") else "video", "sources": sources}
