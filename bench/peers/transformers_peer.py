"""The transformers modules, on their own PyTorch code."""

import copy
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from peers.cases import Case, Run
from peers.timing import Calls


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    # transformers hands its work to FLA if it can import it, even on the CPU, where that fails.
    sys.modules["fla"] = None  # type: ignore[assignment]
    if case.kind in ("inkling", "sparse_mla", "static"):
        peer = importlib.import_module(f"peers.transformers_{case.kind}")
        yield from peer.configurations(run, case)
        return
    from transformers import DynamicCache

    config, module = _build(case)
    for dtype in (torch.bfloat16,) if run.on_gpu else (torch.float32, torch.bfloat16):
        module.to(run.device, dtype)
        x = torch.randn(case.sequences, case.lengths[0], case.hidden).to(run.device, dtype)
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        calls = []
        for _ in range(run.copies(case, weight_bytes)):
            layer, cache = copy.deepcopy(module), DynamicCache(config=config)
            layer(x[:, :1], cache_params=cache)  # so that the timed calls continue from a state
            calls.append(functools.partial(layer, x, cache_params=cache))
        yield str(dtype).removeprefix("torch."), calls


def _build(case: Case) -> tuple[Any, torch.nn.Module]:
    common = {
        "hidden_size": case.hidden,
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
        "linear_conv_kernel_dim": case.conv_width,
    }
    if case.kind == "gdn":
        from transformers.models.qwen3_next import modeling_qwen3_next as qwen

        config = qwen.Qwen3NextConfig(
            **common,
            linear_num_key_heads=case.key_heads,
            linear_num_value_heads=case.value_heads,
            linear_key_head_dim=case.key_dim,
            linear_value_head_dim=case.value_dim,
        )
        module = qwen.Qwen3NextGatedDeltaNet(config, 0)
    else:
        from transformers.models.kimi_linear import modeling_kimi_linear as kimi

        config = kimi.KimiLinearConfig(
            **common, linear_num_heads=case.key_heads, linear_head_dim=case.key_dim
        )
        module = kimi.KimiLinearDeltaAttention(config, 0)
    # Gentle decays: strong ones would slow the CPU down with subnormal numbers.
    for name, parameter in module.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.fill_(0 if name.endswith("A_log") else -4)
    return config, module.eval()
