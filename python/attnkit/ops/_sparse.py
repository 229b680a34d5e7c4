"""The operations of sparse MLA. Both caches are addressed by `batch.kv_pages`.

`cache` is [pages, page_size, latent + rotary] in the activations' type or FP8, or vLLM's
[pages, page_size, 656] uint8. `index_cache` is [pages, page_size, index_dim] in the activations'
type, or vLLM's [pages, page_size, index_dim + 4] uint8.
"""

from __future__ import annotations

from typing import Literal

from attnkit.ops._batch import Array, Batch, Written
from attnkit.ops._declare import operation

RopeLayout = Literal["half_split", "interleaved"]


@operation
def mla_prepare_keys(
    batch: Batch,
    *,
    latent: Array,
    latent_norm: Array,
    rotary: Array,
    epsilon: float = 1e-6,
    rope_frequencies: Array,
    rope_amplitude: float = 1.0,
    index_rope_layout: RopeLayout = "half_split",
    cache: Written,
    cache_scale: float = 1.0,
    index_key: Array | None = None,
    index_norm_scale: Array | None = None,
    index_norm_bias: Array | None = None,
    index_cache: Written | None = None,
    low_rank_q: Written | None = None,
    low_rank_q_norm: Array | None = None,
) -> None:
    """Normalises, turns and stores the new keys of attention and of the indexer.

    Args:
        latent, rotary: [tokens, latent] and [tokens, rotary].
        latent_norm: [latent] float32.
        rope_frequencies: [rotary / 2] float32.
        index_key: [tokens, index_dim], with its layer norm's [index_dim] float32 scale and bias.
        low_rank_q: [tokens, rank]; normalised in place with the [rank] float32 `low_rank_q_norm`.
    """


@operation
def mla_prepare_queries(
    batch: Batch,
    *,
    q_rotary: Written,
    rope_frequencies: Array,
    rope_amplitude: float = 1.0,
    index_rope_layout: RopeLayout = "half_split",
    index_q: Array | None = None,
    index_weights: Array | None = None,
    index_q_output: Written | None = None,
    index_weights_output: Written | None = None,
    q_latent: Array | None = None,
    fp8_output: Written | None = None,
    q_scale: float = 1.0,
) -> None:
    """Turns the queries, and readies those of the indexer for `index_scores` and `select`.

    Args:
        q_rotary: [tokens, heads, rotary]; turned in place.
        index_q, index_q_output: [tokens, index_heads, index_dim]. The output is FP8 for a uint8
            `index_cache`, and otherwise has that cache's type.
        index_weights, index_weights_output: [tokens, index_heads]. The output is float32.
        q_latent: [tokens, heads, latent], for attention with FP8 queries.
        fp8_output: [tokens, heads, latent + rotary]; both parts of the query over `q_scale`.
    """


@operation
def index_scores(
    batch: Batch, *, index_q: Array, index_weights: Array, index_cache: Array, scores: Written
) -> None:
    """For each key that a row sees, the sum over heads of weight * max(0, q . key).

    Args:
        index_q, index_weights: the outputs of `mla_prepare_queries`.
        scores: [tokens, the longest context] float32; -inf for what a row does not see.
    """


@operation
def top_k(*, scores: Array, lengths: Array | None = None, indices: Written) -> None:
    """The positions of each row's k largest scores, rising and then -1. Ties go to the lower.

    Args:
        scores: [rows, columns] float32.
        lengths: [rows] int32; the columns that count.
        indices: [rows, k] int32.
    """


@operation
def select(
    batch: Batch, *, index_q: Array, index_weights: Array, index_cache: Array, indices: Written
) -> None:
    """`top_k` of `index_scores` into the [tokens, k] int32 `indices`, in bounded memory."""


@operation
def sparse_attention(
    batch: Batch | None,
    *,
    q_latent: Array,
    q_rotary: Array,
    q_scale: float = 1.0,
    cache: Array,
    cache_scale: float = 1.0,
    indices: Array,
    scale: float,
    output: Written,
    log_sum_exp: Written | None = None,
) -> None:
    """Attention in the latent space, over each row's listed keys.

    Args:
        q_latent, output: [tokens, heads, latent].
        q_rotary: [tokens, heads, rotary].
        indices: [tokens, k] int32; positions in the row's sequence, or without a batch
            page * page_size + index in the page. Negative entries are skipped.
        log_sum_exp: [tokens, heads] float32; -inf for a row without keys.
    """


@operation
def merge_attention(
    *, parts: Array, parts_log_sum_exp: Array, output: Written, log_sum_exp: Written | None = None
) -> None:
    """Joins the results of attention over disjoint sets of keys.

    Args:
        parts: [parts, tokens, heads, dim].
        parts_log_sum_exp: [parts, tokens, heads] float32.
        output, log_sum_exp: like one part.
    """
