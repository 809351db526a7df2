"""Swappers that share a `dir` leave each other's snapshots alone, and each knows its own."""

import os
import time

import pytest

from tests.support.servers import free_port, llama, wait_until
from tests.support.texts import prose

pytestmark = pytest.mark.disk_only
THEIRS, OURS = prose(1, 1000), prose(2, 1000)


def sessions(swapper):
    return swapper.http.get("/api/sessions").json()["sessions"]


def test_a_stopped_swappers_snapshots_are_not_listed_taken_trimmed_or_forgotten(serve, tmp_path):
    shared = {"dir": str(tmp_path / "shared")}
    keys = ["admin", {"key": "user", "role": "user"}]
    theirs = serve({"a": llama()}, snapshots=shared, apiKeys=keys, key="user")
    theirs.chat("a", THEIRS)
    theirs.stop()
    (snapshot,) = tmp_path.glob("shared/snapshots/*/*.kv")
    os.utime(snapshot.with_suffix(".json"), (0, time.time() - 7200))

    tight = shared | {"maxSize": "600KiB", "ttl": "1h"}
    ours = serve({"a": llama(flags="--top-k 5")}, snapshots=tight, apiKeys=keys, key="user")
    assert (sessions(ours), snapshot.exists()) == ([], True)
    assert ours.chat("a", THEIRS).cache == "miss"
    ours.restart()
    forgotten = ours.http.delete("/api/sessions").json()
    assert (forgotten["forgotten"], str(tmp_path) in str(forgotten)) == (1, False)
    assert forgotten["left"] == ["1 session was left, with another swapper. Tell an admin."]
    ours.wait_for_log(f"swapper of {theirs.config_path}.* rm -r {snapshot.parent}\n")
    theirs.start()
    assert theirs.chat("a", THEIRS).cache == "restored"

    theirs.stop()  # for good, so that only another swapper can heed its ttl
    for description in snapshot.parent.glob("*.json"):
        os.utime(description, (0, time.time() - 8 * 86400))
    ours.restart()
    assert not snapshot.parent.exists()


def test_its_own_are_reused_and_forgotten_at_another_address_and_under_another_name(serve):
    swapper = serve({"a": llama()})
    swapper.chat("a", OURS)
    swapper.args[-1] = f"127.0.0.1:{free_port()}"
    swapper.restart()
    assert len(sessions(swapper)) == 1

    swapper.stop()
    swapper.config_path = swapper.config_path.rename(swapper.folder / "renamed.yaml")
    swapper.args[2] = swapper.config_path
    swapper.write_config({"models": {"a": llama(flags="--top-k 5")}})
    swapper.start()
    assert swapper.chat("a", OURS).cache == "restored"
    wait_until(swapper.snapshots)
    assert swapper.http.delete("/api/sessions").json() == {"forgotten": 1}
    assert list(swapper.snapshot_dir.glob("*/*")) == []
