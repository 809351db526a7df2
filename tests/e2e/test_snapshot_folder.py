"""The snapshot folder is not swapper's alone, and anything may happen to it."""

import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support.disks import UNPRIVILEGED, read_only, small_disk
from tests.support.servers import fake, llama, wait_until
from tests.support.texts import prose

pytestmark = pytest.mark.disk_only
PROMPT = prose(1, 1000)


def is_restored(swapper, prompt):
    swapper.chat("a", prompt)
    swapper.unload()
    return swapper.chat("a", prompt).cache == "restored"


def test_only_what_swapper_made_is_deleted(serve, tmp_path):
    swapper = serve({"a": llama()})
    assert is_restored(swapper, PROMPT)
    (snapshot,), root = wait_until(swapper.snapshots), swapper.snapshot_dir
    shutil.copytree(snapshot.parent, root / "backup")
    shutil.copytree(snapshot.parent, tmp_path / "elsewhere")
    (root / "0000000000000000").symlink_to(tmp_path / "elsewhere")
    names = ("config.json", "movie.part", "x.kv", "aaaaaaaaaaaaaaaa.json", "bbbbbbbbbbbbbbbb.kv")
    names += ("cccccccccccccccc.kv",)
    for folder in (root / "2025-12-01", root / "ffffffffffffffff", snapshot.parent):
        folder.mkdir(exist_ok=True)
        for name in names:
            (folder / name).write_text("" if name == "cccccccccccccccc.kv" else '{"version": 1}')
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    theirs = {p for p in files if p.name in names or p.parent.name in ("backup", "elsewhere")}
    assert len(theirs) == 22

    swapper.write_config({"models": {"a": llama("tiny-b")}, "snapshots": {"ttl": "1ms"}})
    swapper.restart()
    swapper.http.delete("/api/sessions").raise_for_status()
    assert swapper.stop() == 0
    assert (snapshot.exists(), [path for path in theirs if not path.exists()]) == (False, [])


def test_old_files_beside_the_learned_figures_stay(serve):
    swapper = serve({"a": fake()})
    (folder := swapper.folder / "state/swapper/learned").mkdir(parents=True)
    for name in ("notes.txt", "a" * 32 + ".json"):
        (folder / name).write_text("mine")
        os.utime(folder / name, (0, time.time() - 400 * 86400))
    swapper.chat("a")
    swapper.stop()
    assert len(list(folder.iterdir())) == 3


def test_a_folder_that_is_deleted_under_a_running_model(serve):
    swapper = serve({"a": llama(flags="-np 1")})
    assert is_restored(swapper, PROMPT)
    wait_until(swapper.snapshots)
    shutil.rmtree(swapper.snapshot_dir.parent)
    snapshots = swapper.status()["snapshots"]
    assert (snapshots["count"], "was deleted" in snapshots["problem"]) == (0, True)
    swapper.chat("a", prose(2, 1000))
    assert swapper.chat("a", PROMPT).cache == "restored"
    assert (swapper.status()["snapshots"]["problem"], swapper.loads()) == ("", 2)


def test_a_folder_that_is_read_only_for_a_while(serve):
    swapper = serve({"a": llama()}, prefix=UNPRIVILEGED)
    assert is_restored(swapper, PROMPT)
    wait_until(swapper.snapshots)
    with read_only(swapper.snapshot_dir):
        assert not is_restored(swapper, prose(2, 1000))
        assert swapper.chat("a", PROMPT).cache == "restored"
        assert "read-only" in swapper.model("a")["snapshots"]["reason"]
        assert "read-only" in swapper.cli("status").stdout
        swapper.chat("a", prose(3, 1000))
    assert swapper.model("a")["snapshots"] == {"enabled": True, "reason": ""}
    swapper.unload()  # it was started while the folder was read-only
    assert swapper.chat("a", prose(3, 1000)).cache == "restored"


def test_a_folder_that_can_be_made_only_later(serve, tmp_path):
    (tmp_path / "file").touch()
    swapper = serve({"a": llama()}, snapshots={"dir": str(tmp_path / "file/below")})
    swapper.chat("a", PROMPT)
    assert "is not a folder" in swapper.status()["snapshots"]["problem"]
    (tmp_path / "file").unlink()
    swapper.unload()
    assert swapper.chat("a", PROMPT).cache == "restored"


def test_a_disk_that_is_full_for_a_while(serve, tmp_path):
    if not (prefix := small_disk(tmp_path / "disk")):
        pytest.skip("this system gives no user a disk of their own")
    swapper = serve({"a": llama()}, snapshots={"dir": str(tmp_path / "disk")}, prefix=prefix)
    swapper.chat("a", PROMPT)
    filler = Path(f"/proc/{swapper.process.pid}/root{tmp_path}/disk/filler")
    filler.write_bytes(bytes(15 << 20))
    assert not is_restored(swapper, PROMPT)
    assert "is full" in swapper.model("a")["snapshots"]["reason"]
    filler.unlink()
    assert is_restored(swapper, PROMPT)


@pytest.mark.parametrize("have_met", [True, False])
def test_two_swappers_find_their_own_caches_whichever_starts_first(serve, tmp_path, have_met):
    both, snapshots = [], {"dir": str(tmp_path / "shared")}

    def cache_of(swapper):
        return swapper.chat("a", prose(both.index(swapper), 600)).cache

    for _ in range(2):
        both.append(serve({"a": llama()}, snapshots=snapshots))
        assert cache_of(both[-1]) == "miss"
        if not have_met:
            both[-1].stop()
    for order in (both[::-1], both, both):
        for swapper in both:
            swapper.stop()
        for swapper in order:
            swapper.start()
            assert cache_of(swapper) == "restored"
    assert "damaged" not in both[0].log + both[1].log
