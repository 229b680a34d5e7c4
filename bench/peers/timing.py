"""Times PyTorch calls the way that `attnkit bench` times its own."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from peers.cases import Run, Timing

# One call for each copy of the data. A round makes each once.
Calls = Sequence[Callable[[], object]]

LEAST_GRAPH_US = 2000.0  # long enough to hide the start of a graph from Python
LEAST_REPLAYS = 5
# Without bf16 instructions a bfloat16 prefill takes many seconds, and is not worth repeating.
HOPELESS_RATIO = 3


def run_round(calls: Calls) -> None:
    for call in calls:
        call()


def time_calls(calls: Calls, run: Run, note: str, best_us: float = math.inf) -> Timing:
    """The median time of one call. `best_us` is that of the peer's other configurations."""
    run_round(calls)
    if not run.on_gpu:
        if (first_us := _host_us(calls) / len(calls)) > HOPELESS_RATIO * best_us:
            return Timing(first_us, note)
        return Timing(_median(lambda: _host_us(calls), run.budget_us) / len(calls), note)
    if _waits_for_device(calls):
        round_us = _median(lambda: _device_us(lambda: run_round(calls)), run.budget_us)
        return Timing(round_us / len(calls), f"{note}, not capturable")
    graph = _capture(calls)
    rounds = math.ceil(LEAST_GRAPH_US / _device_us(graph.replay))
    if rounds > 1:
        calls = list(calls) * rounds
        graph = _capture(calls)
    return Timing(_median(lambda: _device_us(graph.replay), run.budget_us) / len(calls), note)


def _median(measure: Callable[[], float], budget_us: float) -> float:
    times: list[float] = []
    while len(times) < LEAST_REPLAYS or sum(times) < budget_us:
        times.append(measure())
    return statistics.median(times)


def _host_us(calls: Calls) -> float:
    start = time.perf_counter()
    run_round(calls)
    return (time.perf_counter() - start) * 1e6


def _device_us(work: Callable[[], object]) -> float:
    start = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    stop = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3


def _waits_for_device(calls: Calls) -> bool:
    """Asked beforehand, because a failed capture leaves the process unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_round(calls)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _capture(calls: Calls) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_round(calls)
    graph.replay()
    torch.cuda.synchronize()
    return graph
