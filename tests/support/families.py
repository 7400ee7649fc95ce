"""Random-weight checkpoints of multimodal families whose towers are reached through transformers' common interface."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import media
from tests.support.decoders import TEXT, _save, build_vl
from tests.support.qwen3_5 import END

# transformers saves a new model under other names than the released checkpoints have.
_RELEASED_NAMES = {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model.", r"\.model\.model\.": ".model."}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tokenizer(special, size=None, **roles):
    """`special` has the ids that a template has built in, or is a list."""
    special = special if isinstance(special, dict) else {piece: 256 + at for at, piece in enumerate(special)}
    pieces = dict(enumerate(sorted(ByteLevel.alphabet()))) | {index: piece for piece, index in special.items()}
    vocabulary = {pieces.get(index, f"w{index}"): index for index in range(size or max(pieces) + 1)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], unk_token=None, **roles)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def _text(tokenizer, **options):
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    return TEXT | {"vocab_size": len(tokenizer), "head_dim": 32} | ids | options


def _build(folder, config, processor, **levels):
    torch.manual_seed(0)
    model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "projector" in name or "connector" in name:  # some start at zero, and none would show in a log-prob
                weight.normal_(std=0.03)
    weights = load_file(_save(folder, model, processor.tokenizer, processor, **levels) / "model.safetensors")
    for saved, released in _RELEASED_NAMES.items():
        weights = {re.sub(saved, released, name): weight for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def build_smolvlm(folder):
    """Tiles have 64 x 64 pixels and 4 tokens, and an image has up to 2 x 2 of them."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", END, "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer = _tokenizer([*special, *tiles], eos_token="<end_of_utterance>", pad_token=END)
    config = transformers.Idefics3Config(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=_SIGLIP | {"image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=True,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    return _build(folder, config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4))


def build_gemma3(folder):
    """The window is shorter than any prompt, and longer than an image's 16 tokens, as in the released models."""
    special = {piece: 256 + at for at, piece in enumerate(["<bos>", "<pad>", "<start_of_turn>", "<end_of_turn>", END])}
    special |= {"\n" * count: 250 + count for count in range(1, 5)}  # which vLLM looks up
    special |= {"<start_of_image>": 255999, "<end_of_image>": 256000, "<image_soft_token>": 256001}
    markers = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(special, 256064, eos_token="<end_of_turn>", pad_token="<pad>", extra_special_tokens=markers)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, query_pre_attn_scalar=32, **layers),
        vision_config=_SIGLIP | {"image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=256001,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return _build(folder, config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), low=-50)


def build_qwen2_audio(folder):
    special = ["<|endoftext|>", "<|im_start|>", END, "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    tokenizer = _tokenizer(special, eos_token=END, pad_token="<|endoftext|>")
    audio = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = transformers.Qwen2AudioConfig(
        text_config=_text(tokenizer, model_type="qwen2", tie_word_embeddings=False),
        audio_config=audio | {"initializer_range": 0.2},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    return _build(folder, config, transformers.Qwen2AudioProcessor(extractor, tokenizer))


def build_llava(folder):
    tokenizer = _tokenizer(["<s>", "</s>", END, "<image>"], eos_token="</s>", pad_token=END)
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=_SIGLIP | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
        tie_word_embeddings=True,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return _build(folder, config, transformers.LlavaProcessor(images, tokenizer, **options))


# By ms-swift's model type. The plugin has no spec for the last two.
BUILDERS = {
    "smolvlm": build_smolvlm,
    "qwen2_audio": build_qwen2_audio,
    "gemma3_vision": build_gemma3,
    "llava1_5_hf": build_llava,
    "qwen2_vl": lambda folder: build_vl(folder, "qwen2_vl"),
}


def rows_for(family, folder):
    """Six rows: with one item, the same again, two side by side, one amid the text, none, and another."""
    if family == "qwen2_audio":
        kind, items = "audio", [media.wave(folder / f"{at}.wav", 0.6 + 0.5 * at, seed=at) for at in range(4)]
    else:
        sizes = [(90, 60), (60, 200), (120, 120), (64, 80)]
        kind, items = "image", [media.picture(folder / f"{at}.png", *size, at) for at, size in enumerate(sizes)]
    texts = {"<>Which?": items[:1], "<>And now?": items[:1], "<><>Which of them?": items[1:3], "Is <> it?": items[2:3]}
    texts |= {"Say a letter. " * 3: [], "<>Which one?": items[3:]}
    return [
        media.row(text.replace("<>", f"<{kind}>"), **{f"{kind}s": own} if own else {}) for text, own in texts.items()
    ]
