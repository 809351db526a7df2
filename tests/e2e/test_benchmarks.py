"""The benchmark's counts and verdicts. Its times are for `make bench` alone."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import contenders, report, swapping, timing
from benchmarks.report import Result, Target
from tests.support.builds import IS_OLD
from tests.support.servers import model_file


@pytest.mark.parametrize("first", ["tiny-a", "tiny-hybrid"][: 1 if IS_OLD else 2])
def test_only_swapper_keeps_its_cache_over_a_swap(monkeypatch, first):
    monkeypatch.setattr(timing, "SETTLING", 0)
    monkeypatch.setattr(contenders, "OPTIONAL", {})
    files = {"architect": model_file(first), "editor": model_file("tiny-b")}
    sessions, bare_loads = swapping.converse(files, prefix=500, turns=4)
    evaluated = {name: sum(r.evaluated for r in s.replies) for name, s in sessions.items()}
    assert evaluated["swapper"] <= 1.02 * evaluated["never swapped"]
    assert evaluated["router mode"] >= evaluated["never swapped"] + 2 * 500
    loads = {name: len(session.pids) for name, session in sessions.items()}
    assert (loads, len(bare_loads)) == ({"never swapped": 2, "swapper": 4, "router mode": 4}, 4)


def test_a_report_says_what_was_missed(tmp_path):
    targets = [Target("swapper", "a & b", 1.05), Target("swapper", None, 12)]
    result = Result("Swap", "ms", {"a & b": [9, 10, 30], "swapper": [10.51]}, targets)
    report.write("Here.", [result], tmp_path)
    assert (tmp_path / "results.md").read_text().splitlines()[-1] == (
        "| Swap, ms | a & b: 10 (9 to 30)<br>swapper: 10.5 | swapper / a & b: 1.051 "
        "| ≤ 1.05, **missed**<br>≤ 12, met |"
    )
    written = json.loads((tmp_path / "results.json").read_text())
    assert written["results"][0]["samples"] == result.samples
    bars = ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect")[1:]
    assert [bar.get("width") for bar in bars] == ["381", "400"]
