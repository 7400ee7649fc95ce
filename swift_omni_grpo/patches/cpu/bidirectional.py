"""Gives vLLM's CPU attention what its GPU kernels have: the tokens of an image see each other in both directions."""

import copy
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

_MODULE = "vllm.v1.attention.backends.cpu_attn"


@patch(f"{_MODULE}:CPUAttentionBackendImpl.forward", "vLLM 0.23, 0.32", "its kernel takes the images' ranges")
def cpu_bidirectional_images(target: str) -> None:
    """Attention is causal inside an image, also in a model that is trained with both directions there.

    Each of an image's tokens attends once more, as if it were the image's last, with a window that is that much wider.
    The kernel's own mode without a causal mask reads past the end of the keys in vLLM 0.23.
    """

    @wrap(f"{_MODULE}:CPUAttentionMetadataBuilder.build")
    def _build(
        original: Original,
        builder: "CPUAttentionMetadataBuilder",
        common_prefix_len: int,
        common_attn_metadata: "CommonAttentionMetadata",
        **options: object,
    ) -> Any:
        def for_token(request: int, end: int, wider: int) -> Any:
            common, integers = copy.copy(common_attn_metadata), common_attn_metadata.seq_lens.new_tensor
            vars(common).update(num_reqs=1, num_actual_tokens=1, max_query_len=1)
            vars(common).update(query_start_loc=integers([0, 1]), seq_lens=integers([end]), max_seq_len=end)
            common.block_table_tensor = common.block_table_tensor[request : request + 1]
            with temporarily(builder, window_size=_widened(builder.window_size, wider)):
                return original(builder, 0, common)

        metadata = original(builder, common_prefix_len, common_attn_metadata, **options)
        metadata.for_token = for_token
        metadata.mm_prefix_range = getattr(common_attn_metadata, "mm_req_doc_ranges", None)  # 0.23 sets it later
        return metadata

    @wrap(target)
    def _forward(
        original: Original,
        impl: "CPUAttentionBackendImpl",
        layer: torch.nn.Module,
        query: torch.Tensor,
        *args: Any,
        **kwargs: object,
    ) -> torch.Tensor:
        output = original(impl, layer, query, *args, **kwargs)
        cache, metadata = args[2:4]
        for request, ranges in (getattr(metadata, "mm_prefix_range", None) or {}).items():
            start, stop = metadata.query_start_loc[request : request + 2].tolist()
            shift = stop - int(metadata.seq_lens[request])  # from a position to its row
            for first, last in (span for span in ranges if span[1] + shift < stop):
                for row in range(max(first + shift, start), last + shift + 1):
                    wider, one = last + shift - row, slice(row, row + 1)
                    token = metadata.for_token(request, last + 1, wider)
                    with temporarily(impl, sliding_window=_widened(impl.sliding_window, wider)):
                        original(impl, layer, query[one], None, None, cache, token, output[one])
        return output


def _widened(window: int | tuple[int, int], tokens: int) -> Any:
    """Return a sliding window widened to the left by `tokens`.

    A window is a size, or a pair of its reach to the left and to the right. It is negative where there is none.
    """
    if isinstance(window, tuple):
        return _widened(window[0], tokens), window[1]
    return window + tokens if window > 0 else window
