"""A bare thinker, scored as ms-swift does and with the optimizations. Needs torch, transformers and peft alone."""

import dataclasses
import functools
import math

import peft
import torch
import transformers

from swift_omni_grpo.backends.runner import Runner
from swift_omni_grpo.compute.clips import ClipPool, model_inputs
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.sharing import Sharing
from swift_omni_grpo.compute.towers import Towers
from swift_omni_grpo.models import spec_by_class
from swift_omni_grpo.tools.demo.miniature import _thinker_config, _tokenizer

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
TEMPERATURE = 0.9
LETTERS = 256  # the ids below this are text


def build_thinker(family, *, lora=False, towers=False, dtype=DTYPE, attention="sdpa", **text):
    """With random weights and gradient checkpointing. `text` changes the language model's config."""
    stem = "Qwen3OmniMoe" if family == QWEN3 else "Qwen2_5Omni"
    shape = _thinker_config(_tokenizer(family), family == QWEN3)
    sections = text.pop("mrope_section", None)
    shape["text_config"] |= text
    shape["text_config"]["rope_parameters"] |= {"mrope_section": sections} if sections else {}
    shape["audio_config"]["output_dim"] = shape["vision_config"]["out_hidden_size"] = shape["text_config"][
        "hidden_size"
    ]
    torch.manual_seed(0)
    config = getattr(transformers, f"{stem}ThinkerConfig")(**shape)
    with DEVICE:
        cls = getattr(transformers, f"{stem}ThinkerForConditionalGeneration")
        thinker = cls._from_config(config, dtype=dtype, attn_implementation=attention)
    if lora:
        targets = r"model\.layers\..*\.(q|k|v|o|gate|up|down)_proj"
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), thinker)
    for tower in (thinker.visual, thinker.audio_tower):
        tower.requires_grad_(towers)
    thinker.model.gradient_checkpointing_enable({"use_reentrant": False})
    return thinker.train()


def prompt(thinker, *, text=5, frames=0, side=4, sound=0, seed=0):
    """Encoded as ms-swift's template would: a video of frames x side x side patches, `sound` mel frames, then text."""
    generator, config = torch.Generator().manual_seed(seed), thinker.config
    ids, media = [1], {}
    if frames:
        vision = config.vision_config
        pixels = 3 * vision.temporal_patch_size * vision.patch_size**2
        media["pixel_values_videos"] = torch.randn(frames * side**2, pixels, generator=generator).to(thinker.dtype)
        media["video_grid_thw"] = torch.tensor([[frames, side, side]])
        media["video_second_per_grid"] = torch.tensor([1.0])
        ids += [config.vision_start_token_id, *[config.video_token_id] * (frames * side**2 // 4)]
        ids += [config.vision_end_token_id]
    if sound:
        assert sound % 100 == 0
        media["input_features"] = torch.randn(1, 128, sound, generator=generator).to(thinker.dtype)
        media["feature_attention_mask"] = torch.ones(1, sound, dtype=torch.long)
        tokens = sound // 100 * (13 if hasattr(thinker.audio_tower, "conv_chunksize") else 25)
        ids += [config.audio_start_token_id, *[config.audio_token_id] * tokens, config.audio_end_token_id]
    return {"input_ids": ids + [2 + index % 7 for index in range(text - 1)], **media}


def answered(encoded, lengths, seed=0):
    """One sample for each length of completion."""
    generator, ids = torch.Generator().manual_seed(seed), encoded["input_ids"]
    completions = [torch.randint(LETTERS, (length,), generator=generator).tolist() for length in lengths]
    return [encoded | {"input_ids": ids + own, "labels": [-100] * len(ids) + own} for own in completions]


def continued(sample, result, length):
    """The sample with a later turn: `result`, which is made by `prompt`, and an answer of `length` tokens."""
    names = (sample.keys() | result.keys()) - {"input_ids", "labels"}
    media = {name: torch.cat([part[name] for part in (sample, result) if name in part]) for name in names}
    (turn,) = answered(result, [length])
    return media | {name: sample[name] + turn[name] for name in ("input_ids", "labels")}


def _media_inputs(samples):
    inputs = {}
    for name in ("pixel_values_videos", "video_grid_thw", "input_features", "feature_attention_mask"):
        if parts := [sample[name] for sample in samples if name in sample]:
            width = max(part.shape[-1] for part in parts)
            padded = [torch.nn.functional.pad(part, (0, width - part.shape[-1])) for part in parts]
            inputs[name] = torch.cat(padded).to(DEVICE)
    return inputs


def _positions(thinker, sample):
    ids, mask = torch.tensor([sample["input_ids"]]), sample.get("feature_attention_mask")
    sounds, timing = None if mask is None else mask.sum(1), sample.get("video_second_per_grid")
    grids = sample.get("video_grid_thw")
    return thinker.get_rope_index(ids, None, grids, torch.ones_like(ids), False, sounds, timing)[0][:, 0].long()


def _log_probs(logits, targets):
    """ms-swift's steps: cut, divide in place by the temperature, and normalise line by line."""
    logits = logits[:, -targets.shape[1] - 1 : -1].div_(TEMPERATURE)
    if logits.dtype == torch.float32:
        return logits.gather(2, targets[..., None])[..., 0] - torch.stack([line.logsumexp(1) for line in logits])
    lines = zip(logits, targets, strict=True)
    return torch.stack([line.log_softmax(1).gather(1, wanted[:, None])[:, 0] for line, wanted in lines])


class Stock:
    """A micro-batch as ms-swift lays it out: padded on the right, with the prompt and the pixels in every row."""

    def __init__(self, thinker, samples):
        self._thinker = thinker

        def padded(rows, value):
            return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), True, value).to(DEVICE)

        labels = padded([sample["labels"] for sample in samples], -100)
        first = int((labels != -100).int().argmax(1).min())
        self._mask = labels[:, first:] != -100
        self._inputs = _media_inputs(samples) | {
            "input_ids": padded([sample["input_ids"] for sample in samples], 0),
            "attention_mask": padded([[1] * len(sample["input_ids"]) for sample in samples], 0),
            "position_ids": padded([_positions(thinker, sample).T for sample in samples], 0).permute(2, 0, 1),
        }

    def log_probs(self):
        kept, logits = self._mask.shape[1], self._thinker(**self._inputs, use_cache=False).logits
        return _log_probs(logits, self._inputs["input_ids"][:, -kept:])[self._mask]


def towers_of(thinker, **options):
    return Towers(thinker.visual, thinker.audio_tower, **options)


class Shared:
    """The same micro-batch, packed. If its prompt is `cached`, `Accumulated` can share that with others."""

    def __init__(self, thinker, samples, towers, pool=None, cached=False):
        self.runner, pool = Runner(thinker, spec_by_class(thinker), Head(TEMPERATURE), towers), pool or ClipPool()
        media = [pool.media_of(sample) for sample in samples]
        markers = {thinker.config.vision_end_token_id, thinker.config.audio_end_token_id}
        rows = [
            Row.of(s["input_ids"], s["labels"], own, markers, functools.partial(self._split, own))
            for s, own in zip(samples, media, strict=True)
        ]
        packing = self.packing = Packing(rows, DEVICE, cached=cached)
        inputs, later = (model_inputs(packing.media[start:], DEVICE, with_values=False) for start in (0, 1))
        plan = packing.lay_out([_positions(thinker, samples[index]) for index in packing.positioned], inputs)
        self.plan = dataclasses.replace(plan, media=packing.media, later_inputs=later)

    def _split(self, media, ids):
        config, spec = self.runner.core.config, self.runner.spec
        counts = {"video": ids.count(config.video_token_id), "audio": ids.count(config.audio_token_id)}
        return media.split(counts, lambda c: math.prod(c.shape) // 4 if c.shape[1:] else spec.audio_tokens(*c.shape))

    def log_probs(self, plan=None):
        return self.runner.score(self.runner.core, plan or self.plan).logps


class Accumulated:
    """The samples as micro-batches of `size`, each of which holds one prompt."""

    def __init__(self, thinker, samples, towers, size=1, mode="once"):
        self.mode = mode
        pool, starts = ClipPool(), range(0, len(samples), size)
        self._batches = [Shared(thinker, samples[at : at + size], towers, pool, cached=True) for at in starts]

    def each(self):
        """Yields each one's log-probs. With gradients, go back through them before taking the next."""
        sharing, plans = Sharing(self.mode), [batch.plan for batch in self._batches]
        for index, batch in enumerate(self._batches):
            if torch.is_grad_enabled():
                yield sharing.in_training(
                    batch.plan, plans[index + 1 :], lambda plan, _, batch=batch: batch.log_probs(plan)
                )
            else:
                yield batch.log_probs(sharing.without_gradients(batch.plan))


def gradients(thinker, batch):
    """The log-probs, and every gradient of a loss that weighs each token differently."""
    thinker.zero_grad()
    logps = torch.zeros(0, device=DEVICE)
    for part in batch.each() if isinstance(batch, Accumulated) else [batch.log_probs()]:
        (part.float() * (len(logps) + torch.arange(len(part), device=DEVICE)).cos()).sum().backward()
        logps = torch.cat([logps, part.detach().float()])
    found = {name: value.grad for name, value in thinker.named_parameters() if value.grad is not None}
    return logps, {name: gradient.float().clone() for name, gradient in found.items()}
