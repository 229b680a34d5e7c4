"""Sparse MLA with its indexer, as in DeepSeek-V3.2 and GLM-5. vLLM keeps the projections."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from attnkit import ops
from attnkit.vllm._plugin import decide, hold_in_fp32, mark_compiled_graphs
from attnkit.vllm._sparse_backend import PAGE_SIZE, Backend, batch_of

_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
_FP8_NAMES = ("fp8", "fp8_e4m3", "fp8_ds_mla")  # one format, as for vLLM's FlashMLA back end


def _obstacle(vllm_config: Any, config: Any, backend: Any) -> str | None:
    """The same for every layer of a model, since they pass selections on."""
    parallel, drafting = vllm_config.parallel_config, vllm_config.speculative_config
    cache_type = vllm_config.cache_config.cache_dtype
    for_drafts = drafting and drafting.attention_backend
    if backend := backend or vllm_config.attention_config.backend or for_drafts:
        return f"the back end {backend} was asked for"
    for name, size in _SIZES.items():
        if getattr(config, name) != size:
            return f"its {name} is {getattr(config, name)}, and the plugin takes {size}"
    if cache_type not in ("auto", str(torch.get_default_dtype()).split(".")[1], *_FP8_NAMES):
        return f"attnkit lacks its cache type, {cache_type}"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "it is context parallel"
    if vllm_config.attention_config.hisparse_config is not None:
        return "HiSparse keeps its cache on the host"
    has_drafter = drafting and drafting.draft_model_config not in (None, vllm_config.model_config)
    if has_drafter and drafting.method != "mtp":
        return "beside a draft model, its two caches may not share a block table"
    # vLLM hides the model's back end from a layer that predicts further tokens.
    earlier = vllm_config.compilation_config.static_forward_context.values()
    if any(isinstance(it, SparseMla) and not getattr(it, "on_attnkit", True) for it in earlier):
        return "an earlier layer stays there"
    return None


class SparseMla(DeepseekV32Attention):  # type: ignore[misc]
    def __init__(
        self,
        vllm_config: Any,
        config: Any,
        prefix: str,
        topk_indices_buffer: torch.Tensor | None = None,
        attn_backend: Any = None,
        **kwargs: Any,
    ) -> None:
        on_attnkit = decide(prefix, _obstacle(vllm_config, config, attn_backend))
        if on_attnkit and vllm_config.cache_config.cache_dtype in _FP8_NAMES:
            vllm_config.cache_config.cache_dtype = "fp8_ds_mla"
        backend = Backend if on_attnkit else attn_backend
        super().__init__(vllm_config, config, prefix, topk_indices_buffer, backend, **kwargs)
        self.on_attnkit = on_attnkit
        if not on_attnkit:
            return
        mark_compiled_graphs(vllm_config)
        hold_in_fp32(self.q_a_layernorm.weight, self.kv_a_layernorm.weight)
        rope = self.rotary_emb  # plain, or else YaRN
        frequencies = rope._compute_inv_freq(getattr(rope, "scaling_factor", rope.base))
        self.register_buffer("rope_frequencies", frequencies, persistent=False)
        if self.indexer is not None:
            self.indexer.k_cache.get_attn_backend = self.get_attn_backend

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> Any:
        if not self.on_attnkit:
            return super().forward(positions, hidden_states)
        low_rank = self.fused_qkv_a_proj(hidden_states)[0]
        selects = self.indexer is not None and not self.skip_topk
        indexing = self.indexer.wk_weights_proj(hidden_states)[0] if selects else None
        output = low_rank.new_empty(low_rank.shape[0], self.num_heads, self.v_head_dim)
        self._attend(low_rank, indexing, output)
        return self.o_proj(output.flatten(1))[0]

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _attend(
        self, low_rank: torch.Tensor, indexing: torch.Tensor | None, output: torch.Tensor
    ) -> None:
        if get_forward_context().attn_metadata is None:
            step, cache, index_cache = self._padding_step(low_rank)
        else:
            step, _, cache, _ = get_attention_context(self.layer_name)
            index_cache = None if self.indexer is None else self.indexer.k_cache.kv_cache
        batch, rows = batch_of(step), step.num_actual_tokens
        if rows < len(output):
            output[rows:].zero_()
        sizes = (self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim)
        low_rank_q, latent, rotary = low_rank[:rows].split_with_sizes(sizes, 1)
        turning = {
            "rope_frequencies": self.rope_frequencies,
            "rope_amplitude": getattr(self.rotary_emb, "mscale", 1.0),
            "index_rope_layout": "interleaved" if self._index_rope_interleave else "half_split",
        }
        index_keys = {}
        if indexing is not None:
            index_keys = {
                "index_key": indexing[:rows, : self.indexer.head_dim],
                "index_norm_scale": self.indexer.k_norm.weight,
                "index_norm_bias": self.indexer.k_norm.bias,
                "index_cache": index_cache,
            }
        ops.mla_prepare_keys(
            batch,
            latent=latent,
            latent_norm=self.kv_a_layernorm.weight,
            rotary=rotary,
            epsilon=self.kv_a_layernorm.variance_epsilon,
            cache=cache,
            low_rank_q=low_rank_q,
            low_rank_q_norm=self.q_a_layernorm.weight,
            **turning,
            **index_keys,
        )

        low_rank_q = low_rank_q.contiguous()  # as vLLM's quantised projections expect
        q = self.q_b_proj(low_rank_q)[0].view(rows, self.num_heads, self.qk_head_dim)
        q_plain, q_rotary = q.split_with_sizes((self.qk_nope_head_dim, self.qk_rope_head_dim), 2)
        if indexing is None:
            ops.mla_prepare_queries(batch, q_rotary=q_rotary, **turning)
        else:
            weights = indexing[:rows, self.indexer.head_dim :]
            self._select(batch, low_rank_q, weights, q_rotary, index_cache, turning)

        q_latent = torch.bmm(q_plain.transpose(0, 1), self.W_UK_T).transpose(0, 1)
        mixed, _ = self.impl.forward_mqa((q_latent, q_rotary), cache, step, self)
        torch.bmm(mixed.transpose(0, 1), self.W_UV, out=output[:rows].transpose(0, 1))

    def _select(
        self,
        batch: ops.Batch,
        low_rank_q: torch.Tensor,
        raw_weights: torch.Tensor,
        q_rotary: torch.Tensor,
        index_cache: Any,
        turning: dict[str, Any],
    ) -> None:
        """Fills vLLM's buffer of selections. Also turns `q_rotary`."""
        raw_q = self.indexer.wq_b(low_rank_q)[0].view(*raw_weights.shape, self.indexer.head_dim)
        index_q = raw_q.new_empty(raw_q.shape, dtype=torch.float8_e4m3fn)
        index_weights = raw_q.new_empty(raw_weights.shape, dtype=torch.float32)
        ops.mla_prepare_queries(
            batch,
            q_rotary=q_rotary,
            index_q=raw_q,
            index_weights=raw_weights,
            index_q_output=index_q,
            index_weights_output=index_weights,
            **turning,
        )
        ops.select(
            batch,
            index_q=index_q,
            index_weights=index_weights,
            index_cache=index_cache,
            indices=self.topk_indices_buffer[: len(index_q)],
        )

    def _padding_step(self, like: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor | None]:
        """vLLM measures memory before it has caches. A step of padding takes the same workspace."""
        rows, longest = len(like), self._vllm_config.model_config.max_model_len
        zeros = like.new_zeros(2, dtype=torch.int32)
        step = CommonAttentionMetadata(
            query_start_loc=zeros,
            query_start_loc_cpu=None,
            seq_lens=zeros,
            num_reqs=1,
            num_actual_tokens=rows,
            max_query_len=rows,
            max_seq_len=longest,
            block_table_tensor=zeros.new_zeros(1, -(-longest // PAGE_SIZE)),
            slot_mapping=zeros.new_full((rows,), -1),
        )
        cache = like.new_empty(1, PAGE_SIZE, self.head_size)
        if self.indexer is None:
            return step, cache, None
        index_row = self.indexer.k_cache.head_dim
        return step, cache, like.new_empty(1, PAGE_SIZE, index_row, dtype=torch.uint8)
