#!/usr/bin/env python3
"""Prints what a call of an operation costs on the host, apart from its kernels.

The calls have no tokens, so they launch nothing. They still convert every argument, find the stream
and check all shapes. `delta_mixer` has the most arguments.
"""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit import ops

HEADS, DIM, WIDTH = 4, 128, 4
CALLS, REPEATS = 2000, 9


def calls_on(device: str, convert: Callable[[torch.Tensor], Any]) -> dict[str, Callable[[], None]]:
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


def main() -> None:
    kinds = {
        "NumPy": calls_on("cpu", torch.Tensor.numpy),
        "torch, CPU": calls_on("cpu", torch.clone),
    }
    if "cuda:0" in attnkit.devices():
        kinds["torch, CUDA"] = calls_on("cuda", torch.clone)
    print("| Arrays | Operation | µs a call |\n|---|---|---:|")
    for kind, calls in kinds.items():
        for name, call in calls.items():
            seconds = statistics.median(timeit.repeat(call, number=CALLS, repeat=REPEATS))
            print(f"| {kind} | `{name}` | {1e6 * seconds / CALLS:.1f} |")


if __name__ == "__main__":
    main()
