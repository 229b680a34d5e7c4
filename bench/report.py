#!/usr/bin/env python3
"""Turns saved H100 results into the tables of docs/performance.md and the plots in docs/plots.

A result is the JSON of `attnkit bench`, `attnkit bench --sweep` or compare.py. Where several hold a
case or a series, the last counts. Without --docs it only prints the tables.
"""

import argparse
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from figures.standings import find_standings, standings_table, without_targets
from figures.text import cases_table, curves_table, replace_section

ERROR_LIMIT = 1e-2  # that of `attnkit bench`


@dataclass
class Results:
    hardware: str = ""
    cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    series: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, path: Path) -> None:
        try:
            saved = json.loads(path.read_text())
            hardware = saved["hardware"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a result of attnkit bench: {error!r}") from None
        if "H100" not in hardware:
            raise ValueError(f"{path} is from {hardware}, but the targets are for an H100")
        self.hardware = hardware
        self.series |= saved.get("series", {})
        for case in saved.get("cases", []):
            if case["error"] is None or case["error"] > ERROR_LIMIT:
                raise ValueError(f"{path}: {case['name']} did not match the reference")
            self.cases[case["name"]] = case


def make_tables(results: Results) -> dict[str, str]:
    """By the name of their section in the page."""
    tables = {}
    if results.cases:
        tables["targets"] = standings_table(find_standings(results.cases))
    if others := without_targets(results.cases.values()):
        tables["other cases"] = cases_table(others)
    if any(point.get("peers") for points in results.series.values() for point in points):
        tables["curves"] = curves_table(results.series)
    return tables


def write_docs(docs: Path, results: Results, tables: dict[str, str]) -> None:
    from figures.plots import plot_standings, plot_sweep  # only these need matplotlib

    page = (docs / "performance.md").read_text()
    for name, table in tables.items():
        page = replace_section(page, name, table)
    files = {"performance.md": page}
    if results.cases:
        files["plots/peers.svg"] = plot_standings(find_standings(results.cases), results.hardware)
    if results.series:
        files["plots/sweep.svg"] = plot_sweep(results.series, results.hardware)
    (docs / "plots").mkdir(exist_ok=True)
    for name, text in files.items():
        (docs / name).write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--docs", type=Path, help="the folder whose page and plots to rewrite")
    args = parser.parse_args()
    try:
        results = Results()
        for path in args.results:
            results.add(path)
        tables = make_tables(results)
        if args.docs:
            write_docs(args.docs, results, tables)
    except (OSError, ValueError, ImportError) as error:
        print(f"report.py: {error}", file=sys.stderr)
        return 1
    print(*tables.values(), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
