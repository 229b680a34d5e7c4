"""Each H100 case beside its fastest peer, its floor and its target."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from figures.text import markdown_table, microseconds

TARGETS = Path(__file__).resolve().parent.parent / "h100_targets.csv"
TIMED_PEERS = {"fla": "FLA", "flex": "FlexAttention", "cudnn": "cuDNN"}
# It computes less, so it counts only where the targets name it.
WITHOUT_BIAS = "cuDNN"


@dataclass(frozen=True)
class Peer:
    name: str
    us: float
    recorded: bool  # or else timed in the same run


@dataclass(frozen=True)
class Standing:
    case: str
    us: float
    floor_us: float
    target_us: float
    peer: Peer
    published: str  # the authors' figure for faster code that has not been run here

    @property
    def ratio(self) -> float:
        return self.peer.us / self.us

    @property
    def met(self) -> bool:
        return self.us <= self.target_us


def read_targets() -> list[dict[str, str]]:
    with TARGETS.open(newline="") as file:
        return list(csv.DictReader(file))


def fastest_peer(target: dict[str, str], case: dict[str, Any]) -> Peer:
    peers = {target["peer"]: Peer(target["peer"], float(target["recorded_us"]), recorded=True)}
    for key, timing in case.get("peers", {}).items():
        name = TIMED_PEERS.get(key)
        if name and timing["median_us"] and (name != WITHOUT_BIAS or name in peers):
            peers[name] = Peer(name, timing["median_us"], recorded=False)
    return min(peers.values(), key=lambda peer: peer.us)


def find_standings(cases: dict[str, dict[str, Any]]) -> list[Standing]:
    targets = read_targets()
    if missing := [target["case"] for target in targets if target["case"] not in cases]:
        raise ValueError(f"the results lack {', '.join(missing)}")
    standings = []
    for target in targets:
        case = cases[target["case"]]
        times = case["median_us"], case["floor_us"], float(target["target_us"])
        peer = fastest_peer(target, case)
        standings.append(Standing(case["name"], *times, peer, target["published"]))
    return standings


def standings_table(standings: list[Standing]) -> str:
    rows = [
        [
            f"`{it.case}`",
            microseconds(it.us),
            microseconds(it.peer.us),
            f"{it.ratio:.2f}",
            microseconds(it.floor_us),
            f"{it.target_us:g}" + ("" if it.met else ", **missed**"),
            f"{it.peer.name}, {'recorded' if it.peer.recorded else 'same run'}"
            + (f" [{it.published}]" if it.published else ""),
        ]
        for it in standings
    ]
    header = ["Case", "attnkit", "Peer", "Ratio", "Floor", "Target", "The peer"]
    summary = (
        f"{sum(it.met for it in standings)} of {len(standings)} targets are met, and attnkit is "
        f"the faster in {sum(it.ratio > 1 for it in standings)} cases. The geometric mean of the "
        f"ratios is {geometric_mean(it.ratio for it in standings):.2f}."
    )
    return f"{markdown_table(header, rows, text_columns=(0, 6))}\n\n{summary}"


def without_targets(cases: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    named = {target["case"] for target in read_targets()}
    return [case for case in cases if case["name"] not in named]
