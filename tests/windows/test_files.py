"""Locks, privacy and open files on Windows, and the snapshots that depend on them."""

import contextlib
import json
import mmap
import os
import shutil

import pytest
import win32api
import win32con
import win32file
import win32security

from swapper.system import locks, storage
from swapper.system.file_system import delete_together
from swapper.system.windows import open_files
from tests.support.servers import assistant, llama, model_file, user, wait_until

STORY = "Once upon a time there was a small machine with room for one model. " * 8
SYSTEM = "S-1-5-18"


def who_may_open(path):
    asked = win32security.DACL_SECURITY_INFORMATION
    rules = win32security.GetFileSecurity(str(path), asked).GetSecurityDescriptorDacl()
    users = (rules.GetAce(number)[2] for number in range(rules.GetAceCount()))
    return set(map(win32security.ConvertSidToStringSid, users))


def this_user():
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32con.TOKEN_QUERY)
    sid, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
    return win32security.ConvertSidToStringSid(sid)


def saved(swapper, root):
    """Unloads its models, and gives the snapshots' files once they are whole."""
    swapper.http.post("/api/models/unload").raise_for_status()
    count = swapper.status()["snapshots"]["count"]
    wait_until(lambda: len([*root.glob("*/*.json")]) >= count)
    return sorted(root.glob("*/*.kv"))


def test_a_lock_keeps_others_out_but_not_from_reading_or_deleting(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    lock = locks.take(folder)
    assert locks.take(folder) is None
    assert lock.is_on(folder)
    folder.rmdir()
    assert not lock.is_on(folder)
    lock.release()
    with pytest.raises(FileNotFoundError), locks.turn(folder):
        pass
    assert [*tmp_path.iterdir()] == []


def test_replacing_an_open_file_waits_and_else_leaves_it_as_it_was(tmp_path, monkeypatch):
    path = tmp_path / "state.json"
    path.write_bytes(b"old")
    with path.open("rb") as held:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(open_files, "PATIENCE", 0)
            storage.write_atomically(path, b"new\n")
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
        monkeypatch.setattr(open_files.time, "sleep", lambda _: held.close())
        storage.write_atomically(path, b"new\n")
    assert path.read_bytes() == b"new\n"


def test_files_go_together_or_not_at_all(tmp_path):
    paths = [tmp_path / name for name in ("free", "mapped", "missing")]
    for path in paths[:2]:
        path.write_bytes(b"weights")
    with paths[1].open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapping, pytest.raises(PermissionError):
        delete_together(paths)
    assert sorted(tmp_path.iterdir()) == paths[:2]
    delete_together(paths)
    assert [*tmp_path.iterdir()] == []


def test_a_stamp_shows_a_change_that_keeps_the_size_and_the_time_of_writing(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"one")
    before = storage.stamps([path])
    facts = path.stat()

    def shows_a_change():
        path.write_bytes(b"two")
        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        return storage.stamps([path]) != before

    assert wait_until(shows_a_change)
    assert storage.stamps([tmp_path])[0] and storage.stamps([tmp_path / "none"]) == [()]


def test_a_user_with_any_name_has_private_snapshots_in_windows_own_folders(serve, tmp_path):
    home = tmp_path / "Zoë 山田 O'Neil"
    home.mkdir()
    model = shutil.copy(model_file("tiny-a"), home / "modèle 一.gguf")
    env = dict.fromkeys(["XDG_CACHE_HOME", "XDG_STATE_HOME"], "") | {"LOCALAPPDATA": str(home)}
    swapper = serve({"a": llama(model)}, env=env)
    turn = [user(STORY), assistant(swapper.chat("a", STORY).text), user("Go on.")]
    assert "Windows has no folder in RAM" in swapper.status()["snapshots"]["memory"]["problem"]
    root = home / "swapper/cache/snapshots"
    (snapshot,) = saved(swapper, root)
    swapper.restart()
    assert swapper.chat("a", turn).cache == "restored"
    assert swapper.stop() == 0

    state = home / "swapper/state"
    private = [root, snapshot.parent, *root.glob("*/*.json"), state / "usage"]
    private += state.glob("snapshot-dirs/*")
    assert [path for path in private if who_may_open(path) != {this_user(), SYSTEM}] == []
    assert [*home.rglob("*.lock")] == []


def with_room_for(snapshots, serve, root):
    """A swapper that has saved one snapshot, that file, and the disk's limit in bytes."""
    settings = {"dir": str(root.parent)}
    swapper = serve({"a": llama(flags="-np 1")}, snapshots=settings)
    swapper.chat("a", f"First. {STORY}")
    (first,) = saved(swapper, root)
    limit = int(first.stat().st_size * snapshots)
    assert swapper.stop() == 0
    swapper.write_config(swapper.config | {"snapshots": settings | {"maxSize": f"{limit}B"}})
    swapper.start()
    return swapper, first, limit


def test_an_open_snapshot_goes_later_and_counts_against_the_limit_until_then(serve, tmp_path):
    root = tmp_path / "named/snapshots"
    swapper, first, limit = with_room_for(2.5, serve, root)

    def size_on_disk():
        return sum(path.stat().st_size for path in root.glob("*/*.kv"))

    with first.open("rb"):
        for opening in ("Second.", "Third.", "Fourth."):
            swapper.chat("a", f"{opening} {STORY}")
            saved(swapper, root)
        wait_until(lambda: swapper.status()["snapshots"]["count"] == 1)
        wait_until(lambda: len([*root.glob("*/*.json")]) == 2)
        assert first.exists() and size_on_disk() <= limit
    wait_until(lambda: not first.exists(), "the closed file to be deleted")
    assert swapper.chat("a", f"Fourth. {STORY} Go on.").cache == "restored"


def test_no_snapshot_is_kept_in_the_room_of_one_that_could_not_be_deleted(serve, tmp_path):
    root = tmp_path / "named/snapshots"
    swapper, first, _ = with_room_for(1.5, serve, root)
    with first.open("rb"):
        swapper.chat("a", f"Second. {STORY}")
        assert saved(swapper, root) == [first]


def test_a_snapshot_that_a_scanner_keeps_to_itself_is_not_taken_for_damaged(serve):
    swapper = serve({"a": llama(flags="-np 1")})
    swapper.chat("a", STORY)
    (path,) = saved(swapper, swapper.snapshot_dir)
    alone = win32file.CreateFile(str(path), win32con.GENERIC_READ, 0, None, 3, 0, None)
    with contextlib.closing(alone):
        assert swapper.chat("a", f"{STORY} Go on.").cache != "restored"
        assert "keeps its snapshot from being read" in json.dumps(swapper.last_request())
        assert swapper.status()["snapshots"]["count"] == 1


def test_a_snapshot_folder_on_a_missing_drive_is_named_and_models_still_run(serve):
    swapper = serve({"a": llama()}, snapshots={"dir": r"Q:\snapshots"})
    assert swapper.chat("a").text
    assert "Q:" in swapper.status()["snapshots"]["problem"]
