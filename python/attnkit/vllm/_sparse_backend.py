"""The attention back end of both of sparse MLA's caches.

vLLM's own builders split a step into decodes and chunks of prefill for their kernels. attnkit takes
the step as the scheduler describes it.
"""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
)

from attnkit import ops

PAGE_SIZE = 16 if current_platform.is_cpu() else 64  # as with vLLM's kernels


def batch_of(step: Any) -> ops.Batch:
    # A graph replays with longer contexts than it was captured with.
    capturing = step.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()
    return ops.Batch(
        offsets=step.query_start_loc[: step.num_reqs + 1],
        max_length=step.max_query_len,
        context_lengths=step.seq_lens[: step.num_reqs],
        kv_pages=step.block_table_tensor[: step.num_reqs],
        kv_token_slots=step.slot_mapping[: step.num_actual_tokens],
        max_context=None if capturing else step.max_seq_len,
    )


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        return common_attn_metadata.replace()  # vLLM goes on to change its own


class Attention(MLAAttentionImpl):  # type: ignore[misc]
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, num_heads: int, head_size: int, scale: float, **_: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], cache: torch.Tensor, step: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        q_latent, q_rotary = q
        output = q_latent.new_empty(q_latent.shape)
        ops.sparse_attention(
            batch_of(step),
            q_latent=q_latent,
            q_rotary=q_rotary,
            cache=cache,
            indices=layer.topk_indices_buffer[: len(output)],
            scale=self.scale,
            output=output,
        )
        return output, None


class Backend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "ATTNKIT_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
