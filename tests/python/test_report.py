"""bench/report.py, on made-up results."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
PAGE = """Before
<!-- targets -->
old
<!-- end of targets -->
<!-- other cases -->
<!-- end of other cases -->
After
"""


@pytest.fixture
def cases():
    """Each exactly meets its target."""
    with (BENCH / "h100_targets.csv").open() as file:
        targets = {row["case"]: float(row["target_us"]) for row in csv.DictReader(file)}
    return {
        name: {"name": name, "median_us": us, "floor_us": 1.0, "error": 0.001}
        for name, us in (targets | {"gdn-layer-8k": 1000.0}).items()
    }


def report(folder, cases, *flags, hardware="NVIDIA H100", fla_us=()):
    points = [{"size": size, "median_us": 2.0 * size, "floor_us": size} for size in (1, 2, 4, 8)]
    for point, us in zip(points, fla_us, strict=False):
        point["peers"] = {"fla": {"median_us": us}}
    saved = {"hardware": hardware, "cases": [*cases.values()], "series": {"kda-h4-length": points}}
    (folder / "saved.json").write_text(json.dumps(saved))
    command = [sys.executable, BENCH / "report.py", folder / "saved.json", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_fastest_peer_counts_and_is_labelled(tmp_path, cases):
    cases["gdn-core-8k"] |= {"median_us": 778.0, "peers": {"fla": {"median_us": 500.0}}}
    cases["gdn-decode-b32"]["peers"] = {"fla": {"median_us": 72.0}}
    cases["gdn-decode-b256"]["peers"] = {"fla": {"median_us": None}}
    cases["inkling-global-8k"]["peers"] = {"cudnn": {"median_us": 1.0}}
    text = report(tmp_path, cases).stdout
    assert "`gdn-core-8k` | 778.0 | 389.0 | 0.50 | 1.00 | 240, **missed** | FlashInfer, rec" in text
    assert "`gdn-decode-b32` | 36.0 | 72.0 | 2.00 | 1.00 | 36 | FLA, same run" in text
    assert "245 | FLA, recorded" in text
    assert "2100 | FlexAttention, recorded" in text
    assert "30 of 31 targets are met" in text


def test_a_curve_shows_where_the_peer_comes_closest(tmp_path, cases):
    text = report(tmp_path, cases, fla_us=(6.0, None, 4.0, 32.0)).stdout
    assert "| `kda-h4-length` | fla | 3 of 4 | 0.50 | 4 | 2.00 |" in text


def test_it_rewrites_only_its_sections(tmp_path, cases):
    page = tmp_path / "performance.md"
    page.write_text(PAGE)
    targets, summary, others = report(tmp_path, cases, "--docs", tmp_path).stdout.split("\n\n")
    assert "`gdn-layer-8k`" in others
    expected = PAGE.replace("old", f"{targets}\n\n{summary}")
    assert page.read_text() == expected.replace("<!-- end of other", f"{others}<!-- end of other")
    assert "mla-decode-b1-h128" in (tmp_path / "plots/peers.svg").read_text()
    assert "kda-h4" in (tmp_path / "plots/sweep.svg").read_text()


def test_unfit_results_change_nothing(tmp_path, cases):
    page = tmp_path / "performance.md"
    page.write_text(PAGE)

    def refusal(**options):
        done = report(tmp_path, cases, "--docs", tmp_path, **options)
        assert done.returncode == 1
        assert page.read_text() == PAGE
        return done.stderr

    assert "is from NVIDIA H200" in refusal(hardware="NVIDIA H200")
    cases["kda-core-8k"]["error"] = None
    assert "kda-core-8k did not match the reference" in refusal()
    del cases["kda-core-8k"]
    assert "lack kda-core-8k" in refusal()
