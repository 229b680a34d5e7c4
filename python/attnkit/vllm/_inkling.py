"""Inkling's attention. vLLM still convolves, normalises and stores the keys and values."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.inkling.nvidia.attention import InklingAttention

from attnkit import ops
from attnkit._inference import size_obstacle
from attnkit.vllm._plugin import decide


class Inkling(InklingAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        obstacle = size_obstacle(self.head_dim, 1)
        if self.kv_cache_torch_dtype != torch.get_default_dtype():  # the model's, while it is built
            obstacle = f"its cache has type {self.kv_cache_dtype}, which is not the model's"
        self.on_attnkit = decide(self.prefix, obstacle)

    def _attention(self, q: torch.Tensor, rel_logits: torch.Tensor, output: torch.Tensor) -> None:
        (self._attend if self.on_attnkit else super()._attention)(q, rel_logits, output)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _attend(self, q: torch.Tensor, rel_logits: torch.Tensor, output: torch.Tensor) -> None:
        metadata = get_forward_context().attn_metadata[self.prefix]
        keys, values = self.kv_cache.split(self.head_dim, 3)
        batch = ops.Batch(
            offsets=metadata.query_start_loc,
            max_length=metadata.max_query_len,
            context_lengths=metadata.seq_lens,
            kv_pages=metadata.block_table[: metadata.seq_lens.shape[0]],
            max_context=metadata.max_seq_len,
        )
        ops.paged_attention(
            batch,
            q=q,
            keys=keys,
            values=values,
            scale=self.scaling,
            window=self.local_extent,
            bias_table=rel_logits,
            output=output,
        )
