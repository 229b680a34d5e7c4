"""transformers' Inkling module, with each of its kinds of attention that need no compiler."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.inkling.modeling_inkling import InklingAttention, InklingTextConfig

from peers.cases import Case, Run
from peers.timing import Calls

MOST_EAGER_TOKENS = 2048


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    module = _build(case)
    for dtype in (torch.bfloat16,) if run.on_gpu else (torch.float32, torch.bfloat16):
        module.to(run.device, dtype)
        for convolution in (module.k_sconv, module.v_sconv):
            convolution.float()  # as from_pretrained leaves them
        x = torch.randn(case.sequences, case.lengths[0], case.hidden).to(run.device, dtype)
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        layers = [copy.deepcopy(module) for _ in range(run.copies(case, weight_bytes))]
        # Eager attention stores every score several times, which a long prompt has no room for.
        for attention in ("sdpa", "eager") if case.lengths[0] <= MOST_EAGER_TOKENS else ("sdpa",):
            for layer in layers:
                layer.config._attn_implementation = attention
            if case.phase == "prefill":
                mask = _mask(case, x) if case.local or attention == "eager" else None
                calls = [functools.partial(layer, x, mask) for layer in layers]
            else:
                calls = [functools.partial(_decode, it, x, _cache(it, case, x)) for it in layers]
            yield f"{str(dtype).removeprefix('torch.')}, {attention}", calls


def _build(case: Case) -> Any:
    sizes = {"num_attention_heads": case.heads, "num_key_value_heads": case.kv_heads}
    sizes["head_dim"] = case.dim
    config = InklingTextConfig(
        **sizes,
        **{f"swa_{name}": size for name, size in sizes.items()},
        hidden_size=case.hidden,
        num_hidden_layers=1,
        layer_types=["hybrid_sliding" if case.local else "hybrid"],
        d_rel=case.profiles,
        rel_extent=case.extent,
        sliding_window_size=case.extent,
        conv_kernel_size=case.conv_width,
        log_scaling_n_floor=128000,
    )
    module = InklingAttention(config, 0)
    module.rel_logits_proj.proj.normal_(std=case.profiles**-0.5)  # it starts uninitialised
    return module.eval()


def _mask(case: Case, x: Tensor) -> Tensor:
    positions = torch.arange(case.lengths[0], device=x.device)
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (case.extent if case.local else len(positions)))
    return x.new_zeros(1, 1, *hidden.shape).masked_fill(hidden, torch.finfo(x.dtype).min)


def _cache(layer: Any, case: Case, x: Tensor) -> Any:
    """A global layer's cache with `past` tokens."""
    cache = DynamicCache(config=layer.config)
    layer(x, None, past_key_values=cache)
    shape = (case.sequences, case.kv_heads, case.past - 1, case.dim)
    cache.update(x.new_empty(shape).normal_(), x.new_empty(shape).normal_(), 0)
    return cache


def _decode(layer: Any, x: Tensor, cache: Any) -> object:
    """Drops the new token again, so that every call finds the same cache."""
    kept = cache.layers[0]
    before = kept.keys, kept.values
    output = layer(x, None, past_key_values=cache)
    kept.keys, kept.values = before
    return output
