"""Checks that each row's media open, that its tags match them, and that its prompt fits."""

import json
import mimetypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from swift.template import Template

from swift_omni_grpo.errors import ConfigError, MediaError, OverlongAudio, UpstreamError
from swift_omni_grpo.media.gate import plan
from swift_omni_grpo.media.pool import cores_per_rank
from swift_omni_grpo.media.probe import untruncated
from swift_omni_grpo.media.reach import MediaReach
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.tools.doctor.datasets import Rows
from swift_omni_grpo.tools.doctor.engine import Engine, encoder_budget
from swift_omni_grpo.tools.doctor.findings import Check, Fault, Findings, Progress, Tally, cause
from swift_omni_grpo.tools.doctor.prompt_size import Size, inputs_of, measure, tags_of
from swift_omni_grpo.tools.doctor.run_config import TrainerArguments
from swift_omni_grpo.utils.wording import plural

Faults = list[tuple[Fault, str]]

_SHRINK = "shrink the media (FPS_MAX_FRAMES, VIDEO_MAX_TOKEN_NUM, IMAGE_MAX_TOKEN_NUM)"
_MOST_THREADS = 18
_UNREADABLE = Fault(
    "media",
    "A file cannot be read",
    "Fix or remove these rows. Relative paths start at the working folder, or at ROOT_IMAGE_DIR.",
)
_SPARE_TAGS = Fault(
    "tags",
    "The text has more tags than the row has media",
    "The model would get the tag as plain text. List the files under images, audios or videos.",
)
_FEW_TAGS = Fault("tags", "The text has tags for only some media", "The others go first. Give each its tag.", "warning")
_UNREAD_MEDIA = Fault(
    "unread-media",
    "The row has no media, and names a file in a column that nothing reads",
    "The model would get the text alone. Rename the column to images, audios or videos with `columns`, or remove it.",
)
_NO_PROMPT = Fault(
    "no-prompt",
    "There is no message from the user",
    "Give each row `messages`, rename its columns with `columns`, or use `omni-grpo convert`.",
    "error",
)
_UNENCODABLE = Fault("unencodable", "The template cannot encode the row", "Fix or remove these rows.")
_OVERLONG_AUDIO = Fault("sound-cut", "The audio is too long for the model", "A run replaces these rows.")
_TOO_MANY = Fault(
    "media-limit",
    "There are more items than vLLM admits",
    "Raise vllm_limit_mm_per_prompt. A video's audio counts as audio.",
)


def check_rows(
    args: TrainerArguments, template: Template, engines: list[Engine], rows: Rows, progress: Progress
) -> Check[list[int]]:
    """Yield the rows' faults, and return the prompt lengths of those that could be encoded."""
    template = untruncated(template, template.mode)
    tally, sizes, reach = Tally(), {}, MediaReach(template)
    # Threads only wait for the decoders' processes. Results are small, so memory does not grow with the set.
    with ThreadPoolExecutor(min(cores_per_rank() + 2, _MOST_THREADS)) as threads:
        results = threads.map(lambda row: _open(template, reach, row), rows.values())
        for done, (place, (size, faults)) in enumerate(zip(rows, results, strict=True), 1):
            if size:
                sizes[place] = size
                faults += _check_limits(args, engines, size)
            for fault, detail in faults:
                tally.add(fault, place, detail)
            progress("Opening the rows", done, len(rows))
    yield from tally.findings(len(rows))
    for engine in engines:
        progress("Asking vLLM for its encoder budget", 0, None)
        yield from _check_budget(args, engine, sizes, len(rows))
    return [size.tokens for size in sizes.values()]


def _open(template: Template, reach: MediaReach, row: dict[str, Any]) -> tuple[Size | None, Faults]:
    """Make a request of a row as a run would, and return its size, if it can be encoded, and its faults."""
    faults: Faults = []
    try:
        if not any(m.get("role") == "user" and m.get("content") is not None for m in row.get("messages") or ()):
            return None, [(_NO_PROMPT, "its columns are " + ", ".join(k for k, v in row.items() if v is not None))]
        sample = OmniSample.from_row(row)
        plan(template, sample)
        reach.check(sample.as_row())
        inputs = inputs_of(json.loads(json.dumps(asdict(sample.to_infer_request()))))  # as a server gets it
        if template.model_meta.is_multimodal and not inputs.is_multimodal:
            others = {name: value for name, value in sample.extra.items() if name != "solution" and _is_media(value)}
            faults += [(_UNREAD_MEDIA, f"{name} holds {value!r:.80}") for name, value in others.items()]
        for kind, (tags, given) in tags_of(inputs).items():
            if tags and tags != given:  # with no tag at all, ms-swift's default is what people mean
                detail = f"{plural(tags, f'<{kind}> tag')} and {plural(given, kind)}"
                faults.append((_SPARE_TAGS if tags > given else _FEW_TAGS, detail))
        return measure(template, inputs), faults
    except MediaError as problem:
        return None, [*faults, (_UNREADABLE, str(problem))]
    except OverlongAudio as problem:
        return None, [*faults, (_OVERLONG_AUDIO, str(problem))]
    except (ConfigError, UpstreamError):
        raise
    except Exception as problem:
        return None, [*faults, (_UNENCODABLE, cause(problem))]


def _is_media(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    kind = mimetypes.guess_type(value)[0] if isinstance(value, str) and "\n" not in value else None
    return bool(kind and kind.startswith(("image/", "audio/", "video/")))


def _check_limits(args: TrainerArguments, engines: list[Engine], size: Size) -> Iterator[tuple[Fault, str]]:
    tokens = plural(size.tokens, "token")
    limits = {("vllm_max_model_len", e.max_model_len) for e in engines if e.max_model_len}
    for key, limit in limits or {("the model's context", args.max_model_len or args.model_info.max_model_len)}:
        if limit and size.tokens >= limit:
            yield Fault("too-long", f"The prompt fills {key} of {limit:,}", f"Raise it, or {_SHRINK}."), tokens
            return
        if limit and size.tokens + args.max_completion_length > limit:
            summary = f"The prompt and max_completion_length {args.max_completion_length:,} exceed {key} of {limit:,}"
            remedy = f"Completions would be cut short. Raise it, or {_SHRINK}."
            yield Fault("too-long", summary, remedy, "warning"), tokens
    if args.max_length and size.tokens > args.max_length:
        deletes = args.truncation_strategy == "delete"
        remedy = f"{'truncation_strategy delete drops such rows. ' * deletes}Raise it, or {_SHRINK}."
        summary = f"The prompt exceeds max_length {args.max_length:,}"
        yield Fault("too-long", summary, remedy, None if deletes else "warning"), tokens
    for engine in engines:
        for kind, limit in engine.media_limits.items():
            most = limit.get("count") if isinstance(limit, dict) else limit
            if most is not None and size.items.get(kind, 0) > most:
                yield _TOO_MANY, f"{plural(size.items[kind], kind)}, and it admits {most}"


def _check_budget(args: TrainerArguments, engine: Engine, sizes: dict[str, Size], rows: int) -> Findings:
    """Check that each clip fits vLLM's encoder cache, in the prompts that fit its context."""
    fitting = {place: size for place, size in sizes.items() if size.tokens < (engine.max_model_len or float("inf"))}
    largest = max((size.demand for size in fitting.values()), default=0)
    budget, tally = encoder_budget(args, engine, largest), Tally()
    fault = Fault(
        "encoder-budget",
        f"A clip needs more embeddings at once than vLLM's encoder cache of {budget or 0:,} holds",
        f"vLLM would never schedule it. Set max_num_batched_tokens to {largest} in vllm_engine_kwargs, or {_SHRINK}.",
    )
    for place, size in fitting.items():
        if budget is not None and size.demand > budget:
            tally.add(fault, place, plural(size.demand, "embedding"))
    yield from tally.findings(rows)
