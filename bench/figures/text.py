"""Markdown tables, and their place in a page."""

import statistics
from collections.abc import Collection, Sequence
from typing import Any


def microseconds(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def markdown_table(
    header: list[str], rows: list[list[str]], text_columns: Collection[int] = (0,)
) -> str:
    rule = ["---" if column in text_columns else "---:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def cases_table(cases: Sequence[dict[str, Any]]) -> str:
    """Every peer that was timed has two columns. Failures follow the table."""
    peers = list(dict.fromkeys(peer for case in cases for peer in case.get("peers", {})))
    header = ["Case", "attnkit", "Floor", "Error"]
    for peer in peers:
        header += [peer, f"{peer} / attnkit"]
    rows = []
    failures = []
    for case in cases:
        error = "not finite" if case["error"] is None else f"{case['error']:.1e}"
        row = [f"`{case['name']}`", microseconds(case["median_us"])]
        row += [microseconds(case["floor_us"]), error]
        for peer in peers:
            timing = case.get("peers", {}).get(peer)
            if timing is None:
                row += ["", ""]
            elif timing["median_us"] is None:
                row += ["failed", ""]
                failures.append(f"- {peer} on `{case['name']}`: {timing['note']}")
            else:
                ratio = timing["median_us"] / case["median_us"]
                row += [microseconds(timing["median_us"]), f"{ratio:.2f}x"]
        rows.append(row)
    return "\n".join([markdown_table(header, rows), "", *failures]).rstrip()


def curves_table(series: dict[str, list[dict[str, Any]]]) -> str:
    """A row for each curve of a sweep and each peer: the range of its time over attnkit's."""
    rows = []
    for name, points in series.items():
        ratios: dict[str, list[tuple[float, int]]] = {}
        for point in points:
            for peer, timing in point.get("peers", {}).items():
                if timing["median_us"] is not None:
                    ratio = timing["median_us"] / point["median_us"]
                    ratios.setdefault(peer, []).append((ratio, point["size"]))
        for peer, timed in ratios.items():
            least, size = min(timed)
            row = [f"`{name}`", peer, f"{len(timed)} of {len(points)}", f"{least:.2f}", str(size)]
            rows.append([*row, f"{statistics.median(ratio for ratio, _ in timed):.2f}"])
    header = ["Curve", "Peer", "Points timed", "Least ratio", "At size", "Median ratio"]
    return markdown_table(header, rows, text_columns=(0, 1))


def replace_section(page: str, name: str, text: str) -> str:
    """Puts `text` between the comments `<!-- name -->` and `<!-- end of name -->`."""
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, _, rest = page.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page lacks {start} followed by {end}")
    return f"{before}{start}\n{text}\n{end}{after}"
