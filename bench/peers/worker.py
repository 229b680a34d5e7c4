"""Times one PyTorch peer in a process of its own: python -m peers.worker PEER REPORT CASE...

It prints a line for each case, and stops at the first failure, which may have broken the device's
context.
"""

import argparse
import dataclasses
import importlib
import json
import math
import sys
import traceback
from pathlib import Path

import torch

from peers.cases import Case, Run, Timing
from peers.processes import RESULT_PREFIX
from peers.timing import run_round, time_calls


def measure(peer: str, run: Run, case: Case, only_warm: bool) -> Timing:
    timings: list[Timing] = []
    for note, calls in importlib.import_module(f"peers.{peer}_peer").configurations(run, case):
        if only_warm:
            run_round(calls[:1])
        else:
            best_us = min((timing.median_us or math.inf for timing in timings), default=math.inf)
            timings.append(time_calls(calls, run, note, best_us))
    return min(timings, key=lambda timing: timing.median_us or 0, default=Timing())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("report", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--only-warm", action="store_true")
    args = parser.parse_args()
    run = Run.read(args.report)
    cases = {case.name: case for case in run.cases}

    # Not inference mode, which turns off the caches that make FLA's ragged calls capturable.
    torch.set_grad_enabled(False)
    if run.on_gpu:
        torch.cuda.set_device(run.device)
    else:
        torch.set_num_threads(run.threads)
    if args.peer == "fla":
        from peers.tuning import take_turns

        take_turns(args.report.with_suffix(".lock"))

    for name in args.names:
        try:
            timing, failed = measure(args.peer, run, cases[name], args.only_warm), False
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            timing, failed = Timing(note=reason), True
        print(RESULT_PREFIX + json.dumps(dataclasses.asdict(timing)), flush=True)
        if failed:
            return 1
        torch.cuda.empty_cache()
    return 0


if __name__ == "__main__":
    sys.exit(main())
