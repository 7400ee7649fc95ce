"""Gives vLLM the trainer's own encoding of a prompt.

Stock sends raw media, and vLLM expands them with a second implementation that disagrees with transformers in many
ways (docs/upstream.md). Here the template encodes once, as for training, and vLLM's processor is not run at all.
"""

import hashlib
import itertools
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.media import pixels
from swift_omni_grpo.media.probe import encode, probe_row
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.infer_engine import VllmEngine
    from swift.template import Template

PROMPT = "omni_prompt"


def check_media_limits(engine: "VllmEngine", inputs: dict[str, Any]) -> None:
    """Raise ValueError if a prompt has more media than vLLM admits, or vLLM would prune its video.

    vLLM's processor would have checked the limits, but it is not run.
    """
    for modality, ranges in inputs.get(PROMPT, {}).get("mm_placeholders", {}).items():
        config = engine.engine.model_config.get_multimodal_config()
        limit = config.get_limit_per_prompt(modality)
        if modality == "video" and getattr(config, "video_pruning_rate", None):
            raise ValueError("vLLM would prune its video, and the trainer would not. Remove video_pruning_rate")
        if len(ranges) > limit:
            raise ValueError(
                f"it has {len(ranges)} {modality} items and vLLM admits {limit} (a video's audio counts as audio). "
                "Raise --vllm_limit_mm_per_prompt"
            )


def encoder_demand(inputs: dict[str, Any]) -> int:
    """Return the most embeddings that vLLM must hold at once. A video and its audio are needed together."""
    demand: dict[int, int] = {}
    for ranges in inputs.get(PROMPT, {}).get("mm_placeholders", {}).values():
        for span in ranges:
            demand[span.offset] = demand.get(span.offset, 0) + span.get_num_embeds()
    return max(demand.values(), default=0)


def engine_input(template: "Template", encoded: dict[str, Any]) -> dict[str, Any]:
    """Return vLLM's engine input for a prompt that the template has encoded: tokens, media tensors and placeholders."""
    token_ids, spec = encoded["input_ids"], spec_of(template)
    fields, ids = spec.vllm_fields(template, encoded), spec.media_token_ids(template.processor)
    if not fields and {ids[kind] for kind in spec.kinds}.isdisjoint(token_ids):
        return {"type": "token", "prompt_token_ids": token_ids}
    if not fields:
        raise ValueError("its text has a place for media, but it has none")
    layout = spec.vllm_layout(template, fields)
    for (name, part), grid in zip(pixels.PARTS.items(), ("image_grid_thw", "video_grid_thw"), strict=True):
        if name in fields and fields[name].dtype == torch.uint8:
            each = pixels.statistics(getattr(template.processor, part)).repeat(len(fields[grid]), 1, 1)
            fields[name + pixels.STATISTICS], layout[name + pixels.STATISTICS] = each, layout[grid]
    items = resolve("vllm.multimodal.inputs:MultiModalKwargsItems").from_hf_inputs(fields, layout)
    placeholders = _placeholders(token_ids, ids)
    for modality, runs in spec.placeholder_runs(fields).items():
        placeholders[modality] = _joined(placeholders[modality], runs)
    for modality in {*items, *placeholders}:
        given, marked = len(items.get(modality, ())), len(placeholders.get(modality, ()))
        if given != marked:
            raise ValueError(f"it has {given} {modality} items, but its text has places for {marked}")
    hashes = {modality: [_digest(item.get_data()) for item in group] for modality, group in items.items()}
    return resolve("vllm.inputs:mm_input")(token_ids, items, hashes, placeholders)


def difference_from_vllm(template: "Template") -> str | None:
    """Return how `engine_input` differs from vLLM's own processor on a probe's media, or None if they agree."""
    processor, kinds = template.vllm_processor, spec_of(template).kinds
    limits = {kind: min(processor.info.allowed_mm_limits.get(kind, 0), 2) for kind in kinds}
    for kind, count in limits.items():
        if not count:
            continue
        raw = encode(template, probe_row([kind], count), "vllm")
        media = processor.info.parse_mm_data({kind: raw[f"{kind}s"]})
        theirs = processor(raw["input_ids"], media, hf_processor_mm_kwargs=raw.get("mm_processor_kwargs") or {})
        ours = engine_input(template, encode(template, probe_row([kind], count)))
        sizes = [[span.get_num_embeds() for span in one["mm_placeholders"][kind]] for one in (ours, theirs)]
        if sizes[0] != sizes[1]:
            return f"the template gives a probe's {kind}s {sizes[0]} placeholders, and vLLM {sizes[1]}"
        for mine, wanted in zip(ours["mm_kwargs"][kind], theirs["mm_kwargs"][kind], strict=True):
            given = mine.get_data()
            for name, value in wanted.get_data().items():
                same_shape = name in given and given[name].shape == value.shape
                if not (same_shape and torch.allclose(given[name].float(), value.float(), atol=0.05)):
                    return f"the template does not make the `{name}` that vLLM does"
    return None


def _placeholders(token_ids: list[int], ids: dict[str, int]) -> dict[str, list[Any]]:
    """Return a range for each run of placeholders, by modality. A video and its audio share one, each with a mask."""
    span = resolve("vllm.multimodal.inputs:PlaceholderRange")
    tokens = torch.tensor(token_ids)
    masks = {modality: tokens == ids[modality] for modality in ("image", "video", "audio") if modality in ids}
    in_run = torch.nn.functional.pad(torch.stack(list(masks.values())).any(0).int(), (1, 1))
    ranges: dict[str, list[Any]] = {modality: [] for modality in masks}
    for start, end in in_run.diff().nonzero().view(-1, 2).tolist():
        for modality, mask in masks.items():
            own = mask[start:end]
            if own.any():
                ranges[modality].append(span(start, end - start, None if own.all() else own.clone()))
    return {modality: found for modality, found in ranges.items() if found}


def _joined(runs: list[Any], counts: list[int]) -> list[Any]:
    """Join each item's runs, such as a video's frames. vLLM looks for their markers from where the range begins."""
    if len(runs) != sum(counts):
        raise ValueError(f"its media have {sum(counts)} frames or tiles, but its text has places for {len(runs)}")
    items, remaining = [], iter(runs)
    for count in counts:
        own = list(itertools.islice(remaining, count))
        start = own[0].offset - 1
        is_embed = torch.zeros(own[-1].offset + own[-1].length - start, dtype=torch.bool)
        for run in own:
            is_embed[run.offset - start :][: run.length] = True
        items.append(type(own[0])(start, len(is_embed), is_embed))
    return items


def _digest(fields: dict[str, torch.Tensor]) -> str:
    """Return a hash of the tensors that the model gets, so that identical audio in two videos is a cache hit."""
    digest = hashlib.sha256()
    for name, tensor in sorted(fields.items()):
        digest.update(f"{name}{tensor.shape}".encode())
        digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def sent_once(engine: "VllmEngine", prompt: dict[str, Any]) -> dict[str, Any]:
    """Return the prompt without the media tensors that vLLM's engine process has already cached."""
    cache = engine.engine.renderer.mm_processor_cache
    if cache is None or "mm_kwargs" not in prompt:
        return prompt
    hashes = prompt["mm_hashes"]
    for digest in (digest for group in hashes.values() for digest in group):
        cache.touch_sender_cache_item(digest)
    items: dict[str, list[Any]] = {modality: [None] * len(group) for modality, group in hashes.items()}
    # In prompt order, as the engine's mirror of this cache will see them.
    for modality, index in resolve("vllm.multimodal.utils:argsort_mm_positions")(prompt["mm_placeholders"]):
        item = prompt["mm_kwargs"][modality][index]
        items[modality][index] = cache.get_and_update_item((item, []), hashes[modality][index])[0]
    return {**prompt, "mm_kwargs": type(prompt["mm_kwargs"])(items)}
