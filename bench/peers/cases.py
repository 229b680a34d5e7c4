"""The cases, as `attnkit bench --json` describes them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # "gdn", "kda", "inkling", "static", "sparse_mla", or one of its operations
    scope: str  # "core", "mixer" or "layer"
    phase: str  # "prefill", "decode" or "verify"
    hidden: int
    lengths: list[int]
    conv_width: int = 0
    copies: int | None = None  # a sweep's own; see Run.copies

    # GDN and KDA
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    # Inkling, static and sparse MLA
    heads: int = 0
    kv_heads: int = 0
    dim: int = 0
    profiles: int = 0
    extent: int = 0  # of the bias, and on a local layer of the window too
    local: bool = False
    past: int = 0  # cached tokens in each sequence
    kv_dtype: str = "bf16"
    slots: int = 0  # of a static cache
    top_k: int = 0

    @property
    def sequences(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def seen_past(self) -> int:
        """The cached tokens that the first new one sees."""
        return min(self.past, self.extent - 1) if self.local else self.past

    @property
    def state_bytes(self) -> int:
        if self.kind in ("inkling", "static"):
            keys = self.sequences * (self.seen_past + self.lengths[0])
            return keys * self.kv_heads * 2 * self.dim * 2
        return 4 * self.sequences * self.value_heads * self.key_dim * self.value_dim


def entries_of(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, a report's cases, and those points of a sweep that describe their work."""
    cases = {case["name"]: case for case in report.get("cases", [])}
    return cases | {
        f"{series}@{point['size']}": point
        for series, points in report.get("series", {}).items()
        for point in points
        if "work" in point
    }


@dataclass(frozen=True)
class Run:
    """What attnkit was timed on, and so what every peer is."""

    device: str
    threads: int
    rotation_bytes: int
    budget_us: float  # to spend on each time
    cases: list[Case]

    @staticmethod
    def read(path: Path) -> "Run":
        report = json.loads(path.read_text())
        cases = [
            Case(name=name, copies=entry.get("copies"), **entry["work"])
            for name, entry in entries_of(report).items()
        ]
        settings = {
            key: report[key] for key in ("device", "threads", "rotation_bytes", "budget_us")
        }
        return Run(**settings, cases=cases)

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    def copies(self, case: Case, weight_bytes: int = 0) -> int:
        """How many states and weights a case rotates through, so that no cache holds them."""
        if case.copies is not None:
            return case.copies
        if case.phase == "prefill":
            return 1
        return math.ceil(self.rotation_bytes / (case.state_bytes + weight_bytes))


@dataclass(frozen=True)
class Timing:
    """A peer's fastest configuration for a case, or why it has none."""

    median_us: float | None = None
    note: str = ""
