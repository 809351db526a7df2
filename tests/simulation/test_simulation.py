"""The whole runtime under seeded chaos, and proof that the simulation notices what it should."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from swapper.config.units import MIB
from tests.simulation.promises import Broken
from tests.simulation.world import LIMITS, POOLED, main, simulate
from tests.support.servers import ROOT


@pytest.mark.timeout(400)
def test_the_promises_hold_through_crashes_reloads_and_hang_ups():
    counts = simulate(seed=1, requests=2200).counts
    happened = {what for what, count in counts.items() if count}
    assert happened >= {
        "crash",
        "freeze",
        "reload",
        "unload",
        "pause",
        "damage",
        "shutdown",
        "left",
    }
    assert min(counts["restores from ram"], counts["restores from disk"]) > 100
    assert counts["whole"] > 1500
    assert counts["turns whose cache had to come back"] > 1000


def test_they_hold_for_a_user_who_reads_between_turns():
    counts = simulate(seed=1, requests=160, is_calm=True).counts
    actions = ("evaluated", "tokens_used", "load", "load_used")
    assert min(counts[f"ahead: {action}"] for action in actions) > 4


def test_they_hold_where_pools_decide_what_runs_together(monkeypatch):
    assert simulate(seed=1, requests=250, limits=POOLED).counts["whole"] > 150
    monkeypatch.setattr("swapper.scheduling.eviction.overdrawn", lambda *_: {})
    with pytest.raises(Broken, match=r"^The pools hold: "):
        simulate(seed=1, requests=250, limits=POOLED)


def test_a_seed_replays_every_step_in_another_process():
    command = [sys.executable, "-m", "tests.simulation.world", "--seed=7", "--requests=120"]
    env = os.environ | {"PYTHONHASHSEED": "random"}
    replay = subprocess.run(
        [*command, "--trace"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    trace = simulate(seed=7, requests=120).trace
    assert replay.stdout.splitlines()[:-1] == trace
    assert simulate(seed=8, requests=20).trace[:20] != trace[:20]


def test_a_seed_that_fails_shows_its_steps_and_how_to_replay_it(monkeypatch, capsys):
    monkeypatch.setattr("swapper.scheduling.eviction.fits_beside", lambda *_: True)
    with pytest.raises(Broken) as first:
        simulate(seed=3, requests=100)
    arguments = first.value.__notes__[-1].split('"')[1]
    with pytest.raises(Broken) as again:
        main([*arguments.split(), "--trace"])
    assert str(again.value) == str(first.value)
    assert capsys.readouterr().out.splitlines() == first.value.trace != []


async def interrupt_replies(commands, name=None):
    commands.hurry()


async def say_yes(*_):
    return True


async def do_nothing(*_):
    pass


# The promise that must be found broken, what is replaced in swapper, and with what.
BREAKS = {
    "Nothing is cut": ("runtime.commands.Commands.unload", interrupt_replies),
    "The budget holds": ("scheduling.eviction.fits_beside", lambda *_: True),
    "Keys share nothing": ("cache.slots.state.Slot.may_hold_other_than", lambda *_: False),
    "Nothing is evaluated twice": ("cache.server_cache.ServerCache.save_before_stop", do_nothing),
    "First in, first out": (
        "scheduling.line.insort",
        lambda line, new: line.insert(0, new),
    ),
    "Nobody starves": ("scheduling.planning._owed_a_turn_before", lambda *_: ()),
    "The answer is right": ("cache.snapshots.disk.DiskTier.is_intact", say_yes),
    "Disk use has a cap": ("cache.snapshots.room.Room._shrink_disk_to", lambda *_: None),
    "A ttl holds": ("scheduling.state.Turn.idle_limit", math.inf),
    "Every wait has a reason": ("runtime.explain.waiting_reason", lambda *_: ""),
    "Nothing is left behind": ("cache.caches.Caches.flush", do_nothing),
}
FAULT_THAT_SHOWS = {
    "Nothing is left behind": "pause",
    "The answer is right": "damage",
    "A ttl holds": "lull",
}
LIMITS_THAT_SHOW = {"Disk use has a cap": replace(LIMITS, disk=4 * MIB)}


@pytest.mark.parametrize("promise", BREAKS)
def test_a_broken_rule_is_noticed(monkeypatch, promise):
    name, replacement = BREAKS[promise]
    monkeypatch.setattr(f"swapper.{name}", replacement)
    faults = {FAULT_THAT_SHOWS.get(promise, "unload"): 1}
    limits = LIMITS_THAT_SHOW.get(promise, LIMITS)
    with pytest.raises(Broken, match=f"^{promise}: "):
        simulate(seed=1, requests=1000, faults=faults, fault_interval=8, limits=limits)
