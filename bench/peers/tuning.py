"""Lets several processes fill Triton's disk cache at once."""

import fcntl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton.testing


def take_turns(lock_path: Path) -> None:
    """Makes the autotuner compile candidates freely, but time them one process at a time.

    Timings that overlap would choose the wrong candidates.
    """
    do_bench = triton.testing.do_bench

    def bench_in_turn(candidate: Callable[[], object], **options: Any) -> Any:
        candidate()
        torch.cuda.synchronize()
        with lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return do_bench(candidate, **(options | {"warmup": 1, "rep": 5}))  # milliseconds

    triton.testing.do_bench = bench_in_turn
