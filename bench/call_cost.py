#!/usr/bin/env python3
"""Prints what Python adds to a call on the host.

The calls of operations have no tokens, so they launch nothing. They still convert every argument,
find the stream and check all shapes. `delta_mixer` has the most arguments. A layer's figure is a
decode step of a tiny layer, less the same step through the bare binding with ready arguments.
"""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers

import attnkit
from attnkit import _core, ops

HEADS, DIM, WIDTH = 4, 128, 4
CALLS, REPEATS = 200, 21
HIDDEN = 64
TINY = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 16}
LAYERS: dict[str, Callable[[], Any]] = {
    "GDN": lambda: transformers.Qwen3_5TextConfig(
        **TINY, linear_num_key_heads=1, linear_num_value_heads=1
    ),
    "Inkling": lambda: transformers.InklingTextConfig(
        **TINY,
        layer_types=["hybrid_sliding"],
        mlp_layer_types=["dense"],
        swa_num_attention_heads=1,
        swa_num_key_value_heads=1,
        sliding_window_size=16,
    ),
}

Call = Callable[[], object]
Convert = Callable[[torch.Tensor], Any]


def calls_on(device: str, convert: Convert) -> dict[str, Call]:
    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Any:
        return convert(torch.zeros(shape, dtype=dtype, device=device))

    batch = ops.Batch(offsets=zeros(2, dtype=torch.int32), slots=zeros(1, dtype=torch.int32))
    rows = {name: zeros(0, HEADS, DIM) for name in ("q", "k", "v", "output", "gate")}
    norm = {"gate": rows.pop("gate"), "norm_weight": zeros(DIM)}
    rule = rows | {"head_decay": zeros(0, HEADS), "beta": zeros(0, HEADS)}
    rule |= {"a_log": zeros(HEADS), "dt_bias": zeros(HEADS), "state": zeros(1, HEADS, DIM, DIM)}
    mixer = rule | norm | {"conv_weight": zeros(3 * HEADS * DIM, WIDTH)}
    mixer |= {f"{part}_history": zeros(1, WIDTH - 1, HEADS * DIM) for part in "qkv"}
    return {
        "gated_norm": lambda: ops.gated_norm(input=rows["v"], output=rows["output"], **norm),
        "delta_rule": lambda: ops.delta_rule(batch, **rule),
        "delta_mixer": lambda: ops.delta_mixer(batch, **mixer),
    }


def decode_steps(folder: str, device: str, convert: Convert) -> tuple[Call, Call]:
    """As users call it, and through the bare binding."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    layer = attnkit.load_layer(folder, 0, device=device, dtype=dtype)
    cache, own = (layer.new_cache(sequences=2, tokens=2 * CALLS * REPEATS) for _ in range(2))
    x, y = torch.zeros(2, 2, HIDDEN, dtype=dtype, device=device)
    given, lengths = convert(x), [1, 1]

    pool, context = own._pool, _core.Context(layer.device)
    context.reserve_workspace(pool.workspace_bytes(context, len(x)))
    views = [_core.Tensor(it.data_ptr(), layer.dtype, it.shape, layer.device) for it in (x, y)]

    def bare(_held: object = (x, y)) -> None:
        pool.forward(context, lengths, views[0], views[1])

    return lambda: layer(given, cache, lengths), bare


def microseconds(call: Call, less: Call | None = None) -> float:
    def once(timed: Call | None) -> float:
        return timeit.timeit(timed, number=CALLS) if timed else 0.0

    return 1e6 / CALLS * statistics.median(once(call) - once(less) for _ in range(REPEATS))


def main() -> None:
    kinds: dict[str, tuple[str, Convert]] = {
        "NumPy": ("cpu", torch.Tensor.numpy),
        "torch, CPU": ("cpu", torch.clone),
    }
    if "cuda:0" in attnkit.devices():
        kinds["torch, CUDA"] = ("cuda", torch.clone)
    rows: dict[str, list[float]] = {}
    for kind in kinds.values():
        for name, call in calls_on(*kind).items():
            rows.setdefault(f"`ops.{name}`", []).append(microseconds(call))
    for name, config in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(config()).save_pretrained(folder)
            steps = [decode_steps(folder, *kind) for kind in kinds.values()]
            rows[f"{name} layer"] = [microseconds(*pair) for pair in steps]
    print("| µs a call", *kinds, sep=" | ", end=" |\n|---|" + "---:|" * len(kinds) + "\n")
    for name, costs in rows.items():
        print(f"| {name}", *(f"{cost:.1f}" for cost in costs), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
