"""Makes the Omni processors answer vLLM's multimodal profiling, directly and through every proxy."""

import functools
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.token_counts import count_tokens
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from transformers import ProcessorMixin

COUNT = "_get_num_multimodal_tokens"
_PARTS = ("image_processor", "video_processor", "feature_extractor")


@patch("{spec.processor}", "transformers 5.12, 5.19", "the processors have it", "modelscope/ms-swift#8035")
def token_counts(processor: str) -> bool:
    """The Omni processors lack `_get_num_multimodal_tokens`, with which vLLM profiles."""
    if lacks := COUNT not in vars(resolve(processor)):
        setattr(resolve(processor), COUNT, count_tokens)
    return lacks


@patch("{spec.processor}", "ms-swift 4.6", "`patch_getattr` does neither", "modelscope/ms-swift#7296")
def tokenizer_proxy(processor: str) -> None:
    """A processor's proxy blames the tokenizer for what both lack, and forwards the hooks of copy and pickle."""
    resolve(processor).__getattr__ = _forward_to_tokenizer
    resolve(processor)._patch = True  # ms-swift's mark for "has a proxy already"


def _forward_to_tokenizer(processor: "ProcessorMixin", name: str) -> Any:
    # Through vars(), because copy and pickle probe an instance before it has any state.
    tokenizer = vars(processor).get("tokenizer")
    if tokenizer is not None and not name.startswith("__") and hasattr(tokenizer, name):
        return getattr(tokenizer, name)
    raise AttributeError(f"{type(processor).__name__!r} object has no attribute {name!r}", name=name, obj=processor)


@wrapping("{spec.processor}.__init__", "ms-swift 4.6", "vLLM is given the processor")
def tokenizer_counts(original: Original, processor: "ProcessorMixin", *args: object, **kwargs: object) -> None:
    """vLLM gets the bare tokenizer and copies it into its cached one, and neither can count media tokens."""
    original(processor, *args, **kwargs)
    counter = object.__new__(type(processor))  # without the tokenizer, so that copying one meets no cycle
    vars(counter).update({name: getattr(processor, name) for name in _PARTS})
    setattr(processor.tokenizer, COUNT, functools.partial(count_tokens, counter))


def install_proxy() -> None:
    """Apply this module's three patches."""
    token_counts()
    tokenizer_counts()
    tokenizer_proxy()
