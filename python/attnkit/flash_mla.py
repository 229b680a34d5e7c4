"""FlashMLA's sparse prefill call, on the CPU or a GPU."""

import torch
from torch import Tensor

from attnkit import ops
from attnkit._inference import dense_rows, refuse_gradients

__all__ = ["flash_mla_sparse_fwd"]


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Attention of each query over its listed rows of `kv`, whose first `d_v` channels are values.

    Args:
        q: [s_q, h_q, d_qk].
        kv: [s_kv, 1, d_qk].
        indices: [s_q, 1, topk] int32. Those outside `kv` are skipped.
        attn_sink: [h_q] float32; a logit that joins the softmax and has no value.
        topk_length: [s_q] int32; how many of each query's indices count.

    Returns:
        The output, [s_q, h_q, d_v]; None, as attnkit does not compute `max_logits`; and the natural
        log-sum-exp, [s_q, h_q], which is +inf for a query without keys.
    """
    refuse_gradients(q, kv, attn_sink)
    if (q.ndim, kv.ndim, indices.ndim) != (3, 3, 3) or (kv.shape[1], indices.shape[1]) != (1, 1):
        raise ValueError(
            "q must be [s_q, h_q, d_qk], kv [s_kv, 1, d_qk] and indices [s_q, 1, topk], "
            f"got {list(q.shape)}, {list(kv.shape)} and {list(indices.shape)}"
        )
    tokens, heads, width = q.shape
    if not 0 < d_v < width:
        raise ValueError(f"d_v must be from 1 to {width - 1}, as d_qk is {width}; got {d_v}")
    for name, given, size in (
        ("attn_sink", attn_sink, heads),
        ("topk_length", topk_length, tokens),
    ):
        if given is not None and given.shape != (size,):
            raise ValueError(f"{name} must have shape [{size}], got {list(given.shape)}")

    listed = indices[:, 0]
    if not listed.is_cuda:  # a GPU skips them itself
        listed = listed.masked_fill(listed >= kv.shape[0], -1)
    if topk_length is not None:
        places = torch.arange(listed.shape[1], device=listed.device)
        listed = listed.masked_fill(places >= topk_length[:, None], -1)
    q = dense_rows(q)
    output = q.new_empty(tokens, heads, d_v)
    log_sum_exp = q.new_empty(tokens, heads, dtype=torch.float32)
    ops.sparse_attention(
        None,
        q_latent=q[:, :, :d_v],
        q_rotary=q[:, :, d_v:],
        cache=dense_rows(kv).transpose(0, 1),  # one page
        indices=dense_rows(listed),
        scale=sm_scale,
        output=output,
        log_sum_exp=log_sum_exp,
    )
    if attn_sink is not None:
        output *= (log_sum_exp - attn_sink).sigmoid().nan_to_num()[:, :, None]
    return output, None, log_sum_exp.masked_fill_(log_sum_exp == -torch.inf, torch.inf)
