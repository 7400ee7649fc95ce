"""Gives vLLM's CPU attention what its GPU kernels have: the tokens of an image see each other in both directions."""

import copy
from typing import Any

import torch

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.host import wrap
from swift_omni_grpo.utils.overrides import temporarily

_MODULE = "vllm.v1.attention.backends.cpu_attn"


@patch(f"{_MODULE}:CPUAttentionBackendImpl.forward", "vLLM 0.23, 0.32", "its kernel takes the images' ranges")
def cpu_bidirectional_images(target: str) -> None:
    """Attention is causal inside an image, also in a model that is trained with both directions there.

    Each image's tokens attend once more, without a causal mask, to the keys up to that image's end.
    """

    @wrap(f"{_MODULE}:CPUAttentionMetadataBuilder.build")
    def _build(original: Any, builder: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        def for_image(request: int, end: int) -> Any:
            common, integers = copy.copy(common_attn_metadata), common_attn_metadata.seq_lens.new_tensor
            vars(common).update(num_reqs=1, num_actual_tokens=end, max_query_len=end, causal=False)
            vars(common).update(query_start_loc=integers([0, end]), seq_lens=integers([end]), max_seq_len=end)
            common.block_table_tensor = common.block_table_tensor[request : request + 1]
            return original(builder, 0, common)

        metadata = original(builder, common_prefix_len, common_attn_metadata, **options)
        metadata.for_image = for_image
        metadata.mm_prefix_range = getattr(common_attn_metadata, "mm_req_doc_ranges", None)  # 0.23 sets it later
        return metadata

    @wrap(target)
    def _forward(original: Any, impl: Any, layer: Any, query: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        output = original(impl, layer, query, *args, **kwargs)
        cache, metadata = args[2:4]
        for request, ranges in (getattr(metadata, "mm_prefix_range", None) or {}).items():
            start, stop = metadata.query_start_loc[request : request + 2].tolist()
            shift, window = stop - int(metadata.seq_lens[request]), impl.sliding_window  # from a position to its row
            for first, last in ranges:
                rows = slice(max(first + shift, start), last + shift + 1)
                if rows.start < rows.stop <= stop:
                    # Without a causal mask the kernel counts its queries from position 0, so zeros fill the start.
                    padded = torch.cat([query.new_zeros(rows.start - shift, *query.shape[1:]), query[rows]])
                    seen, image = torch.empty_like(padded), metadata.for_image(request, last + 1)
                    with temporarily(impl, sliding_window=window[:1] * 2 if isinstance(window, tuple) else window):
                        original(impl, layer, padded, None, None, cache, image, seen)
                    output[rows] = seen[rows.start - shift :]
        return output
