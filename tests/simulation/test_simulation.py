"""The whole runtime under seeded chaos, and proof that the simulation notices what it should."""

import os
import subprocess
import sys

from tests.simulation.world import simulate
from tests.support.servers import ROOT


def test_the_promises_hold_through_crashes_reloads_and_hang_ups():
    counts = simulate(seed=1, requests=2000).counts
    happened = {what for what, count in counts.items() if count}
    assert happened >= {"crash", "freeze", "reload", "unload", "pause", "shutdown", "left"}
    assert counts["whole"] > 1500
    assert counts["turns whose cache had to come back"] > 1000


def test_a_seed_replays_every_step_in_another_process():
    command = [sys.executable, "-m", "tests.simulation.world", "--seed=7", "--requests=200"]
    env = os.environ | {"PYTHONHASHSEED": "random"}
    replay = subprocess.run(
        [*command, "--trace"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    trace = simulate(seed=7, requests=200).trace
    assert replay.stdout.splitlines()[:-1] == trace
    assert simulate(seed=8, requests=20).trace[:20] != trace[:20]
