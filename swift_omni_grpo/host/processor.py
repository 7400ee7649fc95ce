"""Makes the Omni processors answer vLLM's multimodal profiling, directly and through every proxy."""

from typing import Any

from swift_omni_grpo.host.families import FAMILIES
from swift_omni_grpo.media.token_counts import count_tokens
from swift_omni_grpo.utils.host import patch, seam, wrap

COUNT = "_get_num_multimodal_tokens"


def _processor_classes() -> list[Any]:
    return [seam(family.transformers("processing", "Processor")) for family in FAMILIES.values()]


@patch
def token_counts() -> bool:
    """The Omni processors lack the method that vLLM profiles with. Skipped once transformers defines it."""
    lacking = [cls for cls in _processor_classes() if COUNT not in vars(cls)]
    for cls in lacking:
        setattr(cls, COUNT, count_tokens)
    return bool(lacking)


@patch
def tokenizer_proxy() -> None:
    """ms-swift 4 forwards a processor's misses to its tokenizer, which then takes the blame for them.

    Can go when `patch_getattr` names the processor, and stops forwarding copy and pickle hooks.
    """
    for cls in _processor_classes():
        cls.__getattr__ = _forward_to_tokenizer
        cls._patch = True  # ms-swift's mark for "has a proxy already"


def _forward_to_tokenizer(processor: Any, name: str) -> Any:
    # Through vars(), because copy and pickle probe an instance before it has any state.
    tokenizer = vars(processor).get("tokenizer")
    if tokenizer is not None and not name.startswith("__") and hasattr(tokenizer, name):
        return getattr(tokenizer, name)
    raise AttributeError(f"{type(processor).__name__!r} object has no attribute {name!r}", name=name, obj=processor)


@patch
def tokenizer_counts() -> None:
    """ms-swift hands vLLM the bare tokenizer, which vLLM copies into its cached one; both must answer too."""
    for family in FAMILIES.values():

        @wrap(family.transformers("processing", "Processor.__init__"))
        def _(original: Any, processor: Any, *args: Any, **kwargs: Any) -> None:
            original(processor, *args, **kwargs)
            setattr(processor.tokenizer, COUNT, _Counter(processor))


def install_proxy() -> None:
    token_counts()
    tokenizer_counts()
    tokenizer_proxy()


class _Counter:
    """The processor's parts without its tokenizer, so that copying or pickling a tokenizer meets no cycle."""

    def __init__(self, processor: Any) -> None:
        self._class = type(processor)
        self._parts = {
            name: getattr(processor, name) for name in ("image_processor", "video_processor", "feature_extractor")
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processor = object.__new__(self._class)
        vars(processor).update(self._parts)
        return count_tokens(processor, *args, **kwargs)
