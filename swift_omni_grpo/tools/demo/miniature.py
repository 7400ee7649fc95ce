"""Writes a random-weight checkpoint of the real Omni classes, small enough to train on two cores."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from swift_omni_grpo.models.omni import OmniSpec
from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.task import END, write_split
from swift_omni_grpo.utils.ports import free_port

WIDTH = 128
_SPELLINGS = {
    "qwen2_5_omni": ("IMAGE", "AUDIO", "VIDEO", "vision_bos", "vision_eos", "audio_bos", "audio_eos"),
    "qwen3_omni_moe": ("image_pad", "audio_pad", "video_pad", "vision_start", "vision_end", "audio_start", "audio_end"),
}


def miniature_recipe(folder: str | Path, family: str = "qwen3_omni_moe") -> dict[str, Any]:
    """Write a miniature model and the demo's 64 clips to `folder`, and return a recipe that trains it on the CPU."""
    folder = Path(folder).expanduser().resolve()
    build_miniature(family, folder / "model")
    rows = write_split(folder / "data", "train", rows=64, seed=1)
    return recipes.trainer(folder / "model", family, rows, folder / "runs", free_port()) | {"add_version": True}


def build_miniature(
    family: str,
    folder: Path,
    *,
    favoured: Sequence[str] = (*"ABCD", END),
    audio_window: int = 2,
    text_config: dict[str, int] | None = None,
    whisper: str | None = None,
) -> None:
    """Save model and processor in `folder`.

    The model prefers the `favoured` tokens, all alike and whatever the prompt: it knows that an answer is a letter,
    but not which. `audio_window` is the seconds that Qwen2.5-Omni pads all audio to; the released models use 300.
    The encoder of the model `whisper` becomes Qwen2.5-Omni's audio tower, which has the same layers.
    """
    tokenizer = _tokenizer(family)
    tokenizer.add_tokens([word for word in favoured if word not in tokenizer.get_vocab()])
    is_qwen3 = family == "qwen3_omni_moe"
    stem = "Qwen3OmniMoe" if is_qwen3 else "Qwen2_5Omni"
    thinker = _thinker_config(tokenizer, is_qwen3)
    thinker["text_config"] |= text_config or {}
    width = thinker["text_config"]["hidden_size"]
    thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = width
    if whisper is not None:
        encoder = transformers.WhisperModel.from_pretrained(whisper).encoder.float()
        shared = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads", "num_mel_bins")
        thinker["audio_config"] |= {name: getattr(encoder.config, name) for name in shared}
    config = getattr(transformers, f"{stem}Config")(thinker_config=thinker, enable_audio_output=False)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"{stem}ForConditionalGeneration")(config)
        _favour(model.thinker, tokenizer.convert_tokens_to_ids(list(favoured)))
        _rescale_convolutions(model.thinker.audio_tower)
        if whisper is not None:
            _load_whisper(model.thinker.audio_tower, encoder)
    model.save_pretrained(folder)

    patch_size = 16 if is_qwen3 else 14
    getattr(transformers, f"{stem}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=patch_size),
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=patch_size),
        feature_extractor=transformers.WhisperFeatureExtractor(
            feature_size=thinker["audio_config"].get("num_mel_bins", 128), chunk_length=audio_window
        ),
        tokenizer=tokenizer,
    ).save_pretrained(folder)
    if not is_qwen3:
        torch.save({}, folder / "spk_dict.pt")  # from_pretrained insists on a speaker table


def _tokenizer(family: str) -> Any:
    media = {f"{role}_token": f"<|{t}|>" for role, t in zip(OmniSpec.media_roles, _SPELLINGS[family], strict=True)}
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", END, *media.values()]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[],
        eos_token=END,
        pad_token="<|endoftext|>",
        extra_special_tokens=media,
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    return tokenizer


def _thinker_config(tokenizer: "transformers.PreTrainedTokenizerBase", is_qwen3: bool) -> dict[str, Any]:
    ids = {role: tokenizer.convert_tokens_to_ids(getattr(tokenizer, f"{role}_token")) for role in OmniSpec.media_roles}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "rope_parameters": rope,
    }
    audio = dict.fromkeys(("d_model", "output_dim", "encoder_ffn_dim"), WIDTH)
    audio |= {"encoder_layers": 1, "encoder_attention_heads": 2}
    vision: dict[str, Any] = dict.fromkeys(("hidden_size", "out_hidden_size", "intermediate_size"), WIDTH)
    vision |= {"depth": 2, "num_heads": 2}
    thinker = {
        "text_config": text,
        "audio_config": audio,
        "vision_config": vision,
        **{f"{kind}_start_token_id": ids[f"{kind}_bos"] for kind in ("audio", "vision")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos"] for kind in ("audio", "vision")},
        **{f"{role}_token_{'id' if is_qwen3 else 'index'}": ids[role] for role in OmniSpec.media_roles[:3]},
    }
    if is_qwen3:
        rope |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True, "interleaved": True}
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "head_dim": 64}
        audio |= {"n_window": 50, "n_window_infer": 800, "downsample_hidden_size": 16}
        vision |= {"deepstack_visual_indexes": [0], "image_size": 768, "apply_vit_abs_pos_embed": True}
        thinker |= {"position_id_per_seconds": 13, "seconds_per_chunk": 2}
    else:
        vision |= {"fullatt_block_indexes": [1], "tokens_per_second": 25}
    return thinker


def _favour(thinker: "transformers.PreTrainedModel", token_ids: list[int]) -> None:
    """Bias the model towards `token_ids`. The head has no bias, so one residual channel is held constant as one."""
    thinker.model.embed_tokens.weight[:, 0] = 0.5
    for name, weight in thinker.model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[..., 0, :] = 0
    thinker.lm_head.weight[:, 0] = -4
    thinker.lm_head.weight[token_ids, 0] = 0


def _rescale_convolutions(audio_tower: torch.nn.Module) -> None:
    """Draw larger convolution weights: at transformers' initial scale, they map all audio to nearly one point."""
    for name, weight in audio_tower.named_parameters():
        if name.startswith("conv") and name.endswith("weight"):
            weight.normal_(std=3 * weight[0].numel() ** -0.5)


def _load_whisper(audio_tower: torch.nn.Module, whisper: torch.nn.Module) -> None:
    """Copy Whisper's weights into the audio tower, which keeps its own positions and its new last projection."""
    weights = {name: weight for name, weight in whisper.state_dict().items() if name != "embed_positions.weight"}
    weights |= {f"ln_post.{part}": weights.pop(f"layer_norm.{part}") for part in ("weight", "bias")}
    audio_tower.load_state_dict(audio_tower.state_dict() | weights)


if __name__ == "__main__":
    build_miniature(sys.argv[1], Path(sys.argv[2]), **json.loads(sys.argv[3]))
