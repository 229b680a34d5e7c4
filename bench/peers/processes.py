"""Runs each peer apart, so that a crash costs one case and no import changes another peer."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from peers.cases import Case, Run, Timing

RESULT_PREFIX = "result: "
TUNING_TOKENS = 8192
MOST_WARMED_TOKENS = 32768
MOST_FAILURES_IN_A_ROW = 3

Results = Iterator[tuple[Case, Timing]]


def _start_worker(peer: str, report: Path, cases: list[Case], *flags: str) -> subprocess.Popen[str]:
    names = [case.name for case in cases]
    paths = [str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        [sys.executable, "-m", "peers.worker", peer, str(report), *names, *flags],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
    )


def time_torch_peer(peer: str, report: Path, cases: list[Case]) -> Results:
    remaining = list(cases)
    failures = 0
    while remaining and failures < MOST_FAILURES_IN_A_ROW:
        explained = False
        with _start_worker(peer, report, remaining) as worker:
            for line in worker.stdout or ():
                if line.startswith(RESULT_PREFIX):
                    timing = Timing(**json.loads(line.removeprefix(RESULT_PREFIX)))
                    explained = timing.median_us is None
                    failures = failures + 1 if explained else 0
                    yield remaining.pop(0), timing
        if remaining and not explained:
            failures += 1
            yield remaining.pop(0), Timing(note=f"its process ended with {worker.returncode}")
    for case in remaining:
        yield case, Timing(note=f"not tried after {failures} failures in a row")


def warm_fla(report: Path, cases: list[Case], jobs: int) -> None:
    """Compiles and tunes in parallel. Triton keeps the results on disk for the timed run."""
    groups: dict[object, list[Case]] = defaultdict(list)
    # Cases that differ only in length share their tuning, so a typical length goes first.
    for case in sorted(cases, key=lambda case: abs(case.tokens - TUNING_TOKENS)):
        is_core = case.scope == "core"
        groups[case.kind, case.phase, case.value_heads, case.ragged, is_core].append(case)

    def warm(group: list[Case]) -> None:
        _start_worker("fla", report, group, "--only-warm").communicate()
        print("fla: tuned", *(case.name for case in group), file=sys.stderr)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(warm, (group[:1] for group in groups.values())))
        # Some kernels are compiled again for each batch size. Large cases would not fit together.
        rest = [
            case
            for group in groups.values()
            for case in group[1:]
            if case.tokens <= MOST_WARMED_TOKENS
        ]
        list(pool.map(warm, filter(None, (rest[job::jobs] for job in range(jobs)))))


def time_ggml(program: Path, run: Run, cases: list[Case]) -> Results:
    for case in cases:
        command = [str(program), case.kind, str(case.tokens), str(run.threads)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode == 0:
            result = json.loads(done.stdout)
            yield case, Timing(result["median_us"], f"{result['build']}, without the gates")
        else:
            yield case, Timing(note=f"its process ended with {done.returncode}")
