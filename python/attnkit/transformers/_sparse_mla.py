"""DeepSeek-V3.2 and GLM-5. Attention runs in the latent space, so only the latents are cached."""

from typing import Any, ClassVar, Literal

import torch
from transformers.cache_utils import DynamicIndexedLayer

from attnkit import ops
from attnkit.transformers._module import Constants, fp32
from attnkit.transformers._paged import Paged
from attnkit.transformers._paged_cache import PagedLayer
from attnkit.transformers._pool import PAGE_SIZE
from attnkit.transformers._step import Step

_MOST_INDEX_DIM = 128
_LIST_STEP = 128  # a short context gets a short list of keys, in whole tiles
_CHANGING_ROPES = ("dynamic", "longrope")


def _rope_of(outer: list[torch.nn.Module]) -> Any:
    return next((each.rotary_emb for each in outer if hasattr(each, "rotary_emb")), None)


def _key_constants(*weights: torch.Tensor) -> Constants:
    names = ("rope_frequencies", "latent_norm", "low_rank_q_norm")
    names_with_indexer = (*names, "index_norm_scale", "index_norm_bias")
    return {name: fp32(weight) for name, weight in zip(names_with_indexer, weights, strict=False)}


def _matrix_of(projection: Any, like: torch.Tensor) -> torch.Tensor:
    """A quantised or adapted projection shows its matrix by what it makes of the identity."""
    if type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter:
        return projection.weight
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    matrix: torch.Tensor = projection(identity).T.contiguous()
    return matrix


def _per_head(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, n] times [heads, n, m], as contiguous [tokens, heads, m]."""
    result = rows.new_empty(*rows.shape[:2], matrices.shape[2])
    torch.bmm(rows.transpose(0, 1), matrices.to(rows.dtype), out=result.transpose(0, 1))
    return result


class SparseMla(Paged):
    _layer_class = PagedLayer
    _stock_layer_classes = (DynamicIndexedLayer,)
    _index_rope_layout: ClassVar[Literal["half_split", "interleaved"]]

    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        rope = _rope_of(outer)
        if rope is None:
            return "the model's rotary embedding is not among the modules given"
        if any(kind in rope.rope_type for kind in _CHANGING_ROPES):
            return f"the frequencies of {rope.rope_type} RoPE change with the length"
        if module.q_lora_rank is None:
            return "its queries have no low-rank projection"
        index_dim = module.config.index_head_dim
        if index_dim % 4 or index_dim > _MOST_INDEX_DIM:
            return f"index_head_dim={index_dim} is not a multiple of 4 up to {_MOST_INDEX_DIM}"
        return None

    @staticmethod
    def _attach(module: Any, outer: list[torch.nn.Module]) -> None:
        vars(module)["_attnkit_rope"] = _rope_of(outer)  # setattr would make it a submodule

    def _attend(
        self: Any, x: torch.Tensor, step: Step, layer: PagedLayer, indices: torch.Tensor | None
    ) -> tuple[Any, ...]:
        indexer, rope = self.indexer, self._attnkit_rope
        if indexer is None and indices is None:
            raise ValueError("a layer without an indexer needs the selection of an earlier layer")
        tokens, heads = x.shape[0], self.num_heads
        plain, rotary, latent = self.qk_nope_head_dim, self.qk_rope_head_dim, self.kv_lora_rank
        weights = [rope.inv_freq, self.kv_a_layernorm.weight, self.q_a_layernorm.weight]
        if indexer is not None:
            weights += [indexer.k_norm.weight, indexer.k_norm.bias]
        constants = self._constants(_key_constants, *weights)
        frequencies = constants["rope_frequencies"].to(x.device)
        turning = {
            "rope_frequencies": frequencies,
            "rope_amplitude": rope.attention_scaling,
            "index_rope_layout": self._index_rope_layout,
        }

        low_rank_q = self.q_a_proj(x)
        keys = self.kv_a_proj_with_mqa(x)
        cache = layer.pool("latent", step.after, keys, (PAGE_SIZE, latent + rotary))
        batch = step.batch(cache.table)
        index_keys = {}
        if indexer is not None:
            # It grows in step with the latents' pool, and so has the same table.
            index = layer.pool("index", step.after, keys, (PAGE_SIZE, indexer.head_dim))
            index_keys = {"index_key": indexer.wk(x), "index_cache": index.pages}
        ops.mla_prepare_keys(
            batch,
            latent=keys[:, :latent],
            rotary=keys[:, latent:],
            epsilon=self.kv_a_layernorm.variance_epsilon,
            cache=cache.pages,
            low_rank_q=low_rank_q,
            **(constants | turning | index_keys),
        )

        q = self.q_b_proj(low_rank_q).view(tokens, heads, plain + rotary)
        q_plain, q_rotary = q.split_with_sizes((plain, rotary), 2)
        if indexer is None:
            ops.mla_prepare_queries(batch, q_rotary=q_rotary, **turning)
        else:
            indices = self._select(batch, x, low_rank_q, q_rotary, index.pages, turning)
        assert indices is not None

        matrices = _matrix_of(self.kv_b_proj, keys[:, :latent]).view(heads, -1, latent)
        q_latent = _per_head(q_plain, matrices[:, :plain])
        mixed = torch.empty_like(q_latent)
        ops.sparse_attention(
            batch,
            q_latent=q_latent,
            q_rotary=q_rotary,
            cache=cache.pages,
            indices=indices.to(x.device),
            scale=self.scaling,
            output=mixed,
        )
        del q, q_plain, q_rotary, q_latent  # a long prompt's are gigabytes
        return self.o_proj(_per_head(mixed, matrices[:, plain:].mT).flatten(1)), indices

    def _select(
        self: Any,
        batch: ops.Batch,
        x: torch.Tensor,
        low_rank_q: torch.Tensor,
        q_rotary: torch.Tensor,
        index_cache: torch.Tensor,
        turning: dict[str, Any],
    ) -> torch.Tensor:
        """Also turns `q_rotary`."""
        indexer, tokens = self.indexer, x.shape[0]
        raw_q = indexer.wq_b(low_rank_q).view(tokens, indexer.n_heads, indexer.head_dim)
        raw_weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
        index_q = torch.empty_like(raw_q)
        index_weights = torch.empty_like(raw_weights, dtype=torch.float32)
        ops.mla_prepare_queries(
            batch,
            q_rotary=q_rotary,
            index_q=raw_q,
            index_weights=raw_weights.to(raw_q.dtype),
            index_q_output=index_q,
            index_weights_output=index_weights,
            **turning,
        )
        held = -(-(batch.max_context or 1) // _LIST_STEP) * _LIST_STEP
        indices = x.new_empty(tokens, min(indexer.index_topk, held), dtype=torch.int32)
        ops.select(
            batch,
            index_q=index_q,
            index_weights=index_weights,
            index_cache=index_cache,
            indices=indices,
        )
        return indices

    def _run(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: object,  # the kernels turn by each token's place in its sequence
        attention_mask: torch.Tensor | None,
        past_key_values: Any = None,
        position_ids: torch.Tensor | None = None,
        prev_topk_indices: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        return self._run_paged(
            hidden_states, attention_mask, position_ids, past_key_values, options, prev_topk_indices
        )


class GlmMla(SparseMla):
    _index_rope_layout = "interleaved"


class DeepseekMla(SparseMla):
    _index_rope_layout = "half_split"

    def _attend(self, *arguments: Any) -> tuple[Any, ...]:
        return super()._attend(*arguments)[:1]  # no later layer takes its selection
