"""transformers' DeepSeek-V3.2 module. It caches a key and a value for every head."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from peers.cases import Case, Run
from peers.timing import Calls
from peers.transformers_inkling import MOST_EAGER_TOKENS


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    # The other sizes are the config's defaults, which are the released ones.
    config = deepseek.DeepseekV32Config(
        hidden_size=case.hidden,
        num_hidden_layers=1,
        num_attention_heads=case.heads,
        num_key_value_heads=case.heads,
        index_topk=case.top_k,
    )
    module = deepseek.DeepseekV32Attention(config, 0).eval()
    length = case.lengths[0]
    positions = torch.arange(case.past, case.past + length, device=run.device)
    unseen = torch.arange(case.past + length, device=run.device) > positions[:, None]
    for dtype in (torch.bfloat16,) if run.on_gpu else (torch.float32, torch.bfloat16):
        module.to(run.device, dtype)
        x = torch.randn(case.sequences, length, case.hidden).to(run.device, dtype)
        angles = deepseek.DeepseekV32RotaryEmbedding(config)(x, positions[None])
        mask = x.new_zeros(1, 1, *unseen.shape).masked_fill(unseen, torch.finfo(dtype).min)
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        layers = [copy.deepcopy(module) for _ in range(run.copies(case, weight_bytes))]
        calls = [
            functools.partial(_call, layer, (x, angles, mask), _cache(config, case, x))
            for layer in layers
        ]
        for attention in ("sdpa", "eager") if length <= MOST_EAGER_TOKENS else ("sdpa",):
            for layer in layers:
                layer.config._attn_implementation = attention
            yield f"{str(dtype).removeprefix('torch.')}, {attention}", calls


def _cache(config: Any, case: Case, x: Tensor) -> Any:
    if case.past == 0:
        return None
    cache: Any = DynamicCache(config=config)
    shape = (case.sequences, case.heads, case.past)
    keys, values = (
        x.new_empty(*shape, dim).normal_() for dim in (config.qk_head_dim, config.v_head_dim)
    )
    cache.update(keys, values, 0)
    cache.update_indexer(x.new_empty(case.sequences, case.past, config.index_head_dim).normal_(), 0)
    return cache


def _call(layer: Any, arguments: tuple[object, ...], cache: Any) -> object:
    """Drops the new tokens again, so that every call finds the same cache."""
    if cache is None:
        return layer(*arguments)
    kept = cache.layers[0]
    before = kept.keys, kept.values, kept.indexer_keys
    output = layer(*arguments, past_key_values=cache)
    kept.keys, kept.values, kept.indexer_keys = before
    return output
