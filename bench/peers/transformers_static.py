"""transformers' Llama module on a cache that grows and on one of fixed size."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaConfig,
    LlamaRotaryEmbedding,
)

from peers.cases import Case, Run
from peers.timing import Calls


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    config = LlamaConfig(
        hidden_size=case.hidden,
        num_hidden_layers=1,
        num_attention_heads=case.heads,
        num_key_value_heads=case.kv_heads,
        head_dim=case.dim,
    )
    module = LlamaAttention(config, 0).eval()
    for dtype in (torch.bfloat16,) if run.on_gpu else (torch.float32, torch.bfloat16):
        module.to(run.device, dtype)
        x = torch.randn(1, case.tokens, case.hidden).to(run.device, dtype)
        positions = case.past + torch.arange(case.tokens, device=run.device)
        turns = LlamaRotaryEmbedding(config).to(run.device)(x, positions[None])
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        layers = [copy.deepcopy(module) for _ in range(run.copies(case, weight_bytes))]
        for attention, grows in itertools.product(("sdpa", "eager"), (True, False)):
            columns = torch.arange(case.past + case.tokens if grows else case.slots)
            hidden = columns.to(run.device) > positions[:, None]
            mask = x.new_zeros(1, 1, *hidden.shape).masked_fill(hidden, torch.finfo(dtype).min)
            # Without a mask, sdpa need not repeat the KV heads.
            needed = None if grows and case.tokens == 1 else mask
            calls = []
            for layer in layers:
                layer.config._attn_implementation = attention
                cache = _cache(config, case, x, grows)
                calls.append(functools.partial(_step, layer, x, turns, needed, cache, case.past))
            kind = "DynamicCache" if grows else "StaticCache"
            yield f"{str(dtype).removeprefix('torch.')}, {attention}, {kind}", calls


def _cache(config: Any, case: Case, x: Tensor, grows: bool) -> Any:
    cache = DynamicCache(config=config) if grows else StaticCache(config, case.slots)
    shape = (1, case.kv_heads, case.past, case.dim)
    cache.update(x.new_empty(shape).normal_(), x.new_empty(shape).normal_(), 0)
    return cache


def _step(layer: Any, x: Tensor, turns: Any, mask: Tensor | None, cache: Any, past: int) -> object:
    """Drops the new tokens again, so that every call finds the same cache."""
    kept = cache.layers[0]
    before = kept.keys, kept.values
    output = layer(x, turns, mask, past_key_values=cache)
    kept.keys, kept.values = before
    if isinstance(cache, StaticCache):
        kept.cumulative_length.fill_(past)
    return output
