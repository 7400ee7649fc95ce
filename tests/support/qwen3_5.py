"""A random-weight checkpoint of the real Qwen3.5 classes: linear and full attention, a vision tower, a tied head."""

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

WIDTH = 64
END = "<|im_end|>"
# ms-swift's template has the released ids of the placeholders built in, so the vocabulary must reach them.
SPECIAL = {
    "<|endoftext|>": 248044, "<|im_start|>": 248045, END: 248046, "<|vision_start|>": 248053,
    "<|vision_end|>": 248054, "<|image_pad|>": 248056, "<|video_pad|>": 248057,
}  # fmt: skip
VOCABULARY = 248064
# Stock's fp32 sums lose 1e-4 with large logits, or with a long tail of small ones. These levels give neither.
EXACT = {"low": -4, "high": 1}


def build_qwen3_5(folder, also_favoured=(), **levels):
    """Save model and processor in `folder`. The model answers with the letters A to D. Use --model_type qwen3_5."""
    tokenizer = tokenizer_with(SPECIAL, VOCABULARY)
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": True,
        "eos_token_id": SPECIAL[END],
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    vision = {"hidden_size": WIDTH, "out_hidden_size": WIDTH, "intermediate_size": WIDTH, "depth": 1, "num_heads": 1}
    vision["deepstack_visual_indexes"] = []
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
        favour(model.model.language_model, tokenizer.convert_tokens_to_ids([*"ABCD", END, *also_favoured]), **levels)
    model.save_pretrained(folder)
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
    ).save_pretrained(folder)
    return folder


def tokenizer_with(special, size):
    pieces = dict(enumerate(sorted(ByteLevel.alphabet()))) | {index: piece for piece, index in special.items()}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={pieces.get(index, f"w{index}"): index for index in range(size)},
        merges=[],
        eos_token=END,
        pad_token="<|endoftext|>",
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def favour(language_model, token_ids, low=-1, high=2):
    """The head has no bias, so one residual channel is kept positive and serves as one."""
    channel = language_model.embed_tokens.weight[:, 0]
    channel[:] = low
    channel[:256] = 0.2
    channel[token_ids] = high
    for name, weight in language_model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[0] = 0
