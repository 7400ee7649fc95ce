"""Random-weight checkpoints of real text decoders, and of the Qwen-VL families."""

import torch
import transformers

from tests.support.qwen3_5 import END, EXACT, favour, tokenizer_with

_SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    END,
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
# ms-swift's templates have the released ids of the placeholders built in.
RELEASED_IDS = (151643, 151644, 151645, 151652, 151653, 151655, 151656)
SMALL_IDS = tuple(range(256, 263))
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}


def text_model(stem, **options):
    """`stem` is how its classes' names begin, such as "Llama"."""
    ids = {"vocab_size": 264, "eos_token_id": SMALL_IDS[2], "pad_token_id": SMALL_IDS[0], "bos_token_id": None}
    config = getattr(transformers, f"{stem}Config")(**TEXT | {"head_dim": 32} | ids | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_text(folder, stem="Qwen3", **options):
    """Use --template qwen."""
    model = text_model(stem, **options)
    tokenizer = tokenizer_with(dict(zip(_SPECIAL, SMALL_IDS, strict=True)), model.config.vocab_size)
    return _save(folder, model, tokenizer, tokenizer)


def build_vl(folder, family, ids=RELEASED_IDS, **options):
    text = TEXT | {"vocab_size": ids[-1] + 8, "eos_token_id": ids[2], "bos_token_id": None} | options
    tokenizer, third = tokenizer_with(dict(zip(_SPECIAL, ids, strict=True)), text["vocab_size"]), family == "qwen3_vl"
    half = text["hidden_size"] // text["num_attention_heads"] // 2
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [half // 2, half // 4, half // 4]}
    rope |= {"mrope_interleaved": True} if third else {}
    text |= {"rope_parameters": rope} | ({"head_dim": 2 * half} if third else {})
    vision = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": text["hidden_size"], "depth": 2}
    vision |= {"num_heads": 2} | ({"deepstack_visual_indexes": [0]} if third else {"fullatt_block_indexes": [1]})
    if family == "qwen2_vl":
        vision = {"embed_dim": 64, "hidden_size": text["hidden_size"], "depth": 2, "num_heads": 2}
    roles = ("vision_start", "vision_end", "image", "video")
    stem = {"qwen3_vl": "Qwen3VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen2_vl": "Qwen2VL"}[family]
    config = getattr(transformers, f"{stem}Config")(
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
        **{f"{role}_token_id": token for role, token in zip(roles, ids[3:], strict=True)},
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{stem}ForConditionalGeneration")(config)
    processor = getattr(transformers, f"{stem}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16 if third else 14),
        video_processor=transformers.Qwen3VLVideoProcessor() if third else transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
    )
    return _save(folder, model, tokenizer, processor)


def _save(folder, model, tokenizer, processor, **levels):
    with torch.no_grad():
        favour(model.get_decoder(), tokenizer.convert_tokens_to_ids([*"ABCD", END]), **EXACT | levels)
        for name, weight in model.get_decoder().named_parameters():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight *= 4  # attention that is far from uniform
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
