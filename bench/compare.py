#!/usr/bin/env python3
"""Times attnkit and the installed peers on the same cases, and prints a Markdown table.

fla           flash-linear-attention (pip install fla-core): GDN and KDA, on a GPU
flex          torch's FlexAttention: Inkling's attention with its bias, on a GPU
cudnn         cuDNN through torch: the same without the bias or a window, on a GPU
transformers  its modules' own PyTorch code: whole layers, on any device
ggml          the program built from ggml_delta_rule.cpp: one sequence's core, on the CPU
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from figures.text import cases_table, curves_table, microseconds
from peers.cases import Case, Run, entries_of
from peers.processes import Results, time_ggml, time_torch_peer, warm_fla

PEERS = ("fla", "flex", "cudnn", "transformers", "ggml")
PARTS_OF_TORCH = ("flex", "cudnn")
PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", help="cpu or cuda; default: the fastest present")
    add("--filter", help="parts of the names of cases or curves, with commas between")
    add("--sweep", action="store_true", help="time the sweep, of whose peers there is only fla")
    add("--threads", help="CPU threads, for attnkit and every peer")
    add("--milliseconds", help="to spend on each time, likewise")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="default: all that are installed")
    add("--json", type=Path, help="also write the results here, after every case")
    add("--attnkit", type=Path, default=PROGRAMS / "attnkit", help="default: %(default)s")
    add("--ggml", type=Path, default=PROGRAMS / "ggml_delta_rule", help="default: %(default)s")
    add(
        "--jobs", type=int, default=os.cpu_count(), help="processes that tune FLA first; 0 for none"
    )
    args = parser.parse_args()
    if not args.attnkit.is_file():
        parser.error(f"{args.attnkit} does not exist; build it, or give --attnkit")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def run_attnkit(args: argparse.Namespace, report: Path) -> int:
    command = [str(args.attnkit.resolve()), "bench", "--json", str(report)]
    if args.sweep:
        command.append("--sweep")
    for option in ("device", "filter", "threads", "milliseconds"):
        if (value := getattr(args, option)) is not None:
            command.append(f"--{option}={value}")
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode


def covers(peer: str, run: Run, case: Case) -> bool:
    if peer == "fla":
        return run.on_gpu and case.kind in ("gdn", "kda")
    if peer in PARTS_OF_TORCH:
        is_attention = case.kind == "inkling" and case.scope == "core" and case.kv_dtype == "bf16"
        needs_window = case.local and case.phase != "decode"
        return run.on_gpu and is_attention and (peer == "flex" or not needs_window)
    if peer == "transformers":
        return case.scope == "layer"
    is_one_prefill = case.phase == "prefill" and case.sequences == 1
    return not run.on_gpu and case.scope == "core" and is_one_prefill and case.value_heads == 32


def time_peer(peer: str, args: argparse.Namespace, report: Path) -> Results:
    run = Run.read(report)
    cases = [case for case in run.cases if covers(peer, run, case)]
    if not cases:
        return
    package = "torch" if peer in PARTS_OF_TORCH else peer
    if not (args.ggml.is_file() if peer == "ggml" else importlib.util.find_spec(package)):
        print(f"{peer}: not installed, so left out", file=sys.stderr)
    elif peer == "ggml":
        yield from time_ggml(args.ggml.resolve(), run, cases)
    else:
        if peer == "fla" and args.jobs > 0:
            warm_fla(report, cases, args.jobs)
        yield from time_torch_peer(peer, report, cases)


def package_versions() -> dict[str, str]:
    wanted = ("torch", "triton", "fla-core", "transformers")
    return {
        name: distribution.version
        for name in wanted
        for distribution in list(importlib.metadata.distributions(name=name))[:1]
    }


def save(results: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(results, indent=1) + "\n")
        partial.replace(path)


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "attnkit.json"
        status = run_attnkit(args, report)
        if not report.exists():
            return status
        results = json.loads(report.read_text()) | {"versions": package_versions()}
        entries = entries_of(results)
        by_name = {name: entry.setdefault("peers", {}) for name, entry in entries.items()}
        save(results, args.json)
        for peer in (peer for peer in args.peers if peer == "fla" or not args.sweep):
            for case, timing in time_peer(peer, args, report):
                by_name[case.name][peer] = dataclasses.asdict(timing)
                save(results, args.json)
                if timing.median_us is None:
                    status = 1
                took = "failed" if timing.median_us is None else microseconds(timing.median_us)
                print(f"{peer}: {case.name} {took} ({timing.note})", file=sys.stderr)
    print(f"{results['hardware']}. Median times in microseconds.\n")
    print(curves_table(results["series"]) if args.sweep else cases_table(results["cases"]))
    return status


if __name__ == "__main__":
    sys.exit(main())
