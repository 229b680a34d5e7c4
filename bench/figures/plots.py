"""The plots, as SVG text that depends only on the results."""

import io
import re
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from figures.standings import Standing

# For each panel of a sweep: its title, what the size counts, and the series that it shows.
SWEEP_PANELS = (
    ("GDN prefill", "tokens", r"(gdn-(?:k16v32|k8v16|k4v8|k2v4))-length"),
    ("KDA prefill", "tokens", r"(kda-h\d+)-length"),
    ("Inkling prefill, last 4096 tokens", "context", r"(inkling-h(?:64|8)kv[81]|.*l-h64.*)-length"),
    ("Sparse MLA prefill, last 4096 tokens", "context", r"(select-h64|mla-h(?:128|16))-length"),
    ("GDN decode on a ring", "sequences", r"(gdn-(?:k16v32|k8v16|k4v8|k2v4))-ring"),
    ("KDA decode on a ring", "sequences", r"(kda-h\d+)-ring"),
    ("Inkling decode, 2K context", "sequences", r"(inkling-h(?:64|8)kv[81]|.*l-h64.*)-decode"),
    ("Sparse MLA decode, 8K context", "sequences", r"(select-h64|mla-h(?:128|16))-decode"),
)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attnkit"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def plot_standings(standings: list[Standing], hardware: str) -> str:
    figure = Figure(figsize=(9, 8.5), layout="constrained")
    axes = figure.subplots()
    names = [it.case for it in standings]
    for recorded, colour, label in (
        (True, "#9ecae1", "attnkit, against a recorded time"),
        (False, "#3182bd", "attnkit, against a time from the same run"),
    ):
        shown = {row: it for row, it in enumerate(standings) if it.peer.recorded == recorded}
        if shown:
            gains = [it.ratio - 1 for it in shown.values()]
            axes.barh(list(shown), gains, left=1, color=colour, label=label)
    rows = range(len(standings))
    targets = [it.peer.us / it.target_us for it in standings]
    axes.scatter(targets, rows, marker="|", s=110, color="black", label="target", zorder=3)
    floors = [it.peer.us / it.floor_us for it in standings]
    axes.scatter(floors, rows, s=14, color="grey", label="floor", zorder=3)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(rows, names)
    axes.set_ylim(len(standings), -1)
    axes.secondary_yaxis("right").set_yticks(
        rows, [f"{it.ratio:.2f}x {it.peer.name}" for it in standings]
    )
    axes.set_xlabel("Speed over the fastest peer's")
    figure.suptitle(hardware)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return _svg(figure)


def plot_sweep(series: dict[str, list[dict[str, Any]]], hardware: str) -> str:
    figure = Figure(figsize=(15, 7.5), layout="constrained")
    for index, (title, unit, pattern) in enumerate(SWEEP_PANELS):
        axes = figure.add_subplot(2, 4, index + 1, title=title, xlabel=unit)
        for name, points in series.items():
            if match := re.fullmatch(pattern, name):
                sizes = [point["size"] for point in points]
                (line,) = axes.plot(sizes, [point["median_us"] for point in points], label=match[1])
                floors = [point["floor_us"] for point in points]
                axes.plot(sizes, floors, ":", color=line.get_color())
        if axes.lines:
            axes.set_xscale("log", base=2)
            axes.set_yscale("log")
            axes.set_ylim(bottom=1)
            axes.xaxis.set_major_formatter("{x:.0f}")
            axes.yaxis.set_major_formatter("{x:.0f}")
            axes.minorticks_off()
            axes.legend(frameon=False)
    figure.supylabel("Microseconds; floors are dotted")
    figure.suptitle(hardware)
    return _svg(figure)
