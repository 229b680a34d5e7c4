"""A small valid call of each operation: two sequences of 5 and 2 new tokens."""

import torch

from attnkit import ops

TOKENS, PAGES, PAGE_SIZE = 7, 6, 4
CONTEXTS = (9, 2)
TABLE = ((4, 1, 3), (0, -1, -1))


def build(name, device="cpu", dtype=torch.float32):
    """The batch, or None, and the other arguments."""
    generator = torch.Generator().manual_seed(0)

    def rows(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def fp32(*shape):
        return rows(*shape, dtype=torch.float32)

    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def pool(*row):
        return rows(PAGES, 2, PAGE_SIZE, *row)

    offsets, table = int32([0, 5, 7]), int32(TABLE)
    slotted = ops.Batch(offsets=offsets, slots=int32([2, 0]), max_length=5)
    paged = ops.Batch(
        offsets=offsets, context_lengths=int32(CONTEXTS), kv_pages=table, conv_pages=table
    )
    q, k, v = rows(TOKENS, 8, 16).split([2, 2, 4], 1)
    rule = {
        "q": q,
        "k": k,
        "v": v,
        "head_decay": rows(TOKENS, 4),
        "a_log": fp32(4),
        "dt_bias": fp32(4),
        "beta": rows(TOKENS, 4),
        "state": fp32(3, 4, 16, 16),
        "output": rows(TOKENS, 4, 16),
    }
    norm = {"gate": rows(TOKENS, 4, 16), "norm_weight": fp32(16)}
    conv = {"conv_weight": fp32(128, 4), "conv_bias": fp32(128)}
    history = rows(3, 3, 128)
    histories = {
        f"{n}_history": h for n, h in zip("qkv", history.split([32, 32, 64], 2), strict=True)
    }
    kv = {"q": v, "keys": pool(16), "values": pool(16)}
    rope = {"rope_frequencies": fp32(4).abs()}
    latents = {"cache": rows(PAGES, PAGE_SIZE, 24)}
    index = {
        "index_q": rows(TOKENS, 4, 16),
        "index_weights": fp32(TOKENS, 4),
        "index_cache": rows(PAGES, PAGE_SIZE, 16),
    }
    lists = int32([[0, -1, 1]] * TOKENS)
    result = {"output": rule["output"], "log_sum_exp": fp32(TOKENS, 4)}
    ring = fp32(*ops.ring_shape(rule["state"], per_channel=False, draft_tokens=4))
    ring[:, :, 0, :3] = int32([[1, 2, 0], [0, 0, 0], [2, 5, 0]])[:, None]  # updates, drafts, phase
    drafted = ops.Batch(
        offsets=offsets, slots=slotted.slots, parents=int32([-1, 0, 0, 1, 2, -1, 0])
    )
    calls = {
        "causal_conv": (
            slotted,
            conv | {"input": rows(TOKENS, 128), "history": history, "output": rows(TOKENS, 128)},
        ),
        "delta_rule": (slotted, rule),
        "gated_norm": (None, norm | {"input": v, "output": rule["output"]}),
        "delta_mixer": (slotted, rule | norm | conv | histories),
        "commit": (
            drafted,
            {"kept": int32([5, 1]), "ring": ring, "v_history": rows(3, 8, 64), "conv_width": 4},
        ),
        "fold": (None, {"slots": slotted.slots, "state": rule["state"], "ring": ring}),
        "inkling_prepare": (
            paged,
            kv
            | {"k": q, "v": k, "q_output": rule["output"], "scaling_floor": 3}
            | {"k_filter": fp32(32, 4), "v_filter": fp32(32, 4)}
            | {"q_norm": fp32(16), "k_norm": fp32(16)}
            | {"k_history": pool(16), "v_history": pool(16)},
        ),
        "paged_attention": (
            paged,
            kv | result | {"scale": 0.25, "window": 6, "bias_table": rows(TOKENS, 4, 3)},
        ),
        "mla_prepare_keys": (
            paged,
            rope
            | latents
            | {"latent": rows(TOKENS, 16), "latent_norm": fp32(16), "rotary": rows(TOKENS, 8)}
            | {"index_key": rows(TOKENS, 16), "index_cache": index["index_cache"]}
            | {"index_norm_scale": fp32(16), "index_norm_bias": fp32(16)},
        ),
        "mla_prepare_queries": (paged, rope | {"q_rotary": rows(TOKENS, 4, 8)}),
        "index_scores": (paged, index | {"scores": fp32(TOKENS, 12)}),
        "top_k": (None, {"scores": fp32(TOKENS, 9), "lengths": int32(range(7)), "indices": lists}),
        "select": (paged, index | {"indices": lists}),
        "sparse_attention": (
            paged,
            latents
            | result
            | {"q_latent": v, "q_rotary": rows(TOKENS, 4, 8), "indices": lists, "scale": 0.25},
        ),
        "merge_attention": (
            None,
            result | {"parts": rows(2, TOKENS, 4, 16), "parts_log_sum_exp": fp32(2, TOKENS, 4)},
        ),
    }
    return calls[name]
