"""Softmax attention over a paged cache, and Inkling's steps before it.

A pool is a view [pages, kv_heads, page_size, dim]. An FP8 pool holds value / scale.
"""

from __future__ import annotations

from attnkit.ops._batch import Array, Batch, Written
from attnkit.ops._declare import operation


@operation
def inkling_prepare(
    batch: Batch,
    *,
    q: Array,
    k: Array,
    v: Array,
    r: Array | None = None,
    k_filter: Array,
    v_filter: Array,
    q_norm: Array,
    k_norm: Array,
    epsilon: float = 1e-6,
    scaling_floor: int | None = None,
    scaling_alpha: float = 0.1,
    scaling_factors: Array | None = None,
    k_history: Written,
    v_history: Written,
    keys: Written,
    values: Written,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    q_output: Written,
    r_output: Written | None = None,
) -> None:
    """Convolves, normalises and stores the new keys and values; normalises and scales the queries.

    Args:
        q, q_output: [tokens, heads, dim]; they may be one tensor.
        k, v: [tokens, kv_heads, dim].
        r, r_output: [tokens, heads, profiles], likewise; needed only if there is scaling.
        k_filter, v_filter: [kv_heads * dim, width] float32.
        q_norm, k_norm: [dim] float32.
        scaling_floor: q and r grow by 1 + scaling_alpha * ln(max(1, (position + 1) / floor)).
        scaling_factors: [tokens] float32, in place of that.
        k_history, v_history: pools of the raw k and v, addressed by `batch.conv_pages`.
        keys, values: pools addressed by `batch.kv_pages`.
    """


@operation
def paged_attention(
    batch: Batch,
    *,
    q: Array,
    keys: Array,
    values: Array,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    scale: float,
    window: int | None = None,
    bias_coefficients: Array | None = None,
    bias_profiles: Array | None = None,
    bias_table: Array | None = None,
    output: Written,
    log_sum_exp: Written | None = None,
) -> None:
    """Causal attention over pools that already hold the new tokens.

    Args:
        q, output: [tokens, heads, dim].
        window: a query sees this many keys, counting its own.
        bias_coefficients: [tokens, heads, profiles]. A key at distance d gets their product with
        bias_profiles: [extent, profiles], row d, added to its scaled score; or else give
        bias_table: [tokens, heads, extent].
        log_sum_exp: [tokens, heads] float32.
    """
