"""The benchmark's floors do the work that swapper does, and it notices when they don't."""

import contextlib

import pytest

from benchmarks import contenders, full_size, report, swapping, timing
from benchmarks.report import Result
from tests.support.servers import model_file

FILES = {"architect": model_file("tiny-a"), "editor": model_file("tiny-b")}


@pytest.fixture(autouse=True)
def without_rests_or_others(monkeypatch):
    monkeypatch.setattr(timing, "SETTLING", 0)
    monkeypatch.setattr(full_size, "SETTLING", 0)
    monkeypatch.setattr(contenders, "swappers", lambda: {"swapper": contenders.swapper})


def test_an_uncached_swap_is_the_same_work_by_hand():
    times, _, unequal = swapping.swap_uncached(FILES, rounds=1)
    assert [len(times.samples[name]) for name in ("swapper", "by hand")] == [2, 2]
    assert unequal.samples == {"swapper": [0]}


@pytest.mark.skipif(not full_size.RAM.is_dir(), reason="the floor saves to /dev/shm")
def test_a_swap_with_caches_is_the_same_work_by_hand():
    setting = full_size.Setting(FILES, tokens=300, bytes_per_token=16 << 10)
    work = {}
    with contextlib.ExitStack() as stack:
        run = full_size.Run(setting, stack)
        for name in ("swapper", "by hand"):
            run.swap_twice(name)
            work[name] = [turn.work for turn in run.swap_twice(name)]
    assert work["swapper"] == work["by hand"]
    actions = [[action for action, _, _ in turn["moves"]] for turn in work["swapper"]]
    assert actions == [["restored"], ["saved", "restored"]]
    assert all(turn["reused"] > 300 for turn in work["swapper"])


def test_a_floor_that_is_slower_or_does_more_is_a_miss(capsys):
    samples = {"swapper": [0.54], "by hand": [1]}
    slower = Result("Swap", "s", samples, report.near_floor("by hand", 1.05))
    assert "≤ 1.05, met<br>≤ 1.15, **missed**" in report.table([slower])
    unequal = report.unequal_work("Swap", ["a restore", "a load"], ["a restore", "a save"])
    assert "| swapper: 1 |  | ≤ 0, **missed** |" in report.table([unequal])
    assert "swapper did a load, and its floor a save" in capsys.readouterr().out
