"""After a conversation has been forgotten, no copy of it exists or appears."""

import time

import pytest

from tests.support.disks import UNPRIVILEGED, read_only
from tests.support.servers import fake, llama, wait_until
from tests.support.texts import prose

SECRET, OTHER = prose(1, 600), prose(2, 600)
BOBBY = {"authorization": "Bearer bobby"}


def stored(swapper, **options):
    swapper.chat("a", SECRET, **options)
    swapper.unload()


def files_in(folder):
    return list(folder.glob("snapshots/*/*"))


def forget(swapper, *which):
    return swapper.cli("sessions", "forget", *(which or ["--all"]))


def test_during_a_save(serve, threads):
    swapper = serve({"a": llama()})
    swapper.chat("a", SECRET)
    (server,) = swapper.model_processes()
    server.suspend()  # so that the save hangs
    unloading = threads.submit(swapper.unload)
    swapper.wait_for("a", state="stopping")
    forgetting = threads.submit(swapper.http.delete, "/api/sessions")
    since = time.time()
    wait_until(lambda: forgetting.done() or swapper.status()["now"] > since + 0.5)
    server.resume()
    assert forgetting.result().json() == {"forgotten": 1}
    assert files_in(swapper.snapshot_dir.parent) == []
    unloading.result()
    assert (swapper.stop(), files_in(swapper.snapshot_dir.parent)) == (0, [])


def test_its_snapshot_is_not_restored_while_another_model_holds_that_up(serve, threads):
    groups = {"both": {"members": ["a", "b"], "swap": False}}
    swapper = serve({"a": llama(flags="-np 1"), "b": llama("tiny-b")}, groups=groups)
    for prompt in (SECRET, OTHER):
        swapper.chat("a", prompt)
    (first,) = swapper.model_processes()
    swapper.chat("b", OTHER)
    (server,) = set(swapper.model_processes()) - {first}
    server.suspend()  # so that emptying its slot hangs
    forgetting = threads.submit(swapper.http.delete, "/api/sessions")
    wait_until(lambda: swapper.http.get("/api/sessions").json()["sessions"] == [])
    reply = swapper.chat("a", SECRET)
    server.resume()
    assert (reply.cache, forgetting.result().json()) == ("miss", {"forgotten": 3})


def test_during_its_first_reply(serve):
    swapper = serve({"a": llama(flags="-c 8192")}, apiKeys=["alice", "bobby"], key="alice")
    swapper.chat("a", OTHER, BOBBY)
    with swapper.stream("a", SECRET, max_tokens=4000) as stream:
        assert swapper.http.delete("/api/sessions").json() == {"forgotten": 1}
        assert stream.rest()[-2]["timings"]["predicted_n"] == 4000
    assert swapper.chat("a", OTHER, BOBBY).cache == "slot"
    swapper.unload()
    assert swapper.status()["snapshots"]["count"] == 1
    assert swapper.chat("a", SECRET).reused == 0


def test_while_its_request_waits_in_line(serve, threads, gate):
    swapper = serve({"a": llama(), "b": fake()})
    with swapper.stream("b", gate=str(gate)):
        waiting = threads.submit(swapper.chat, "a", SECRET)
        swapper.wait_for("a", queued=1)
        assert swapper.http.delete("/api/sessions").status_code == 200
    assert waiting.result().text
    swapper.unload()
    assert (swapper.stop(), files_in(swapper.snapshot_dir.parent)) == (0, [])


@pytest.mark.disk_only
def test_on_a_read_only_disk_it_fails_and_can_be_tried_again(serve):
    swapper = serve({"a": llama()}, prefix=UNPRIVILEGED)
    stored(swapper, headers={"x-swapper-session": "mine"})
    (snapshot,) = wait_until(swapper.snapshots)
    with read_only(swapper.snapshot_dir):
        refusal = forget(swapper, "mine")
    assert (refusal.returncode, f"{snapshot} is still there" in refusal.stderr) == (1, True)
    assert forget(swapper, "mine").stdout == "Forgot 1 session.\n"
    assert files_in(swapper.snapshot_dir.parent) == []


@pytest.mark.parametrize("own_folder", [False, True])
@pytest.mark.parametrize("how", ["restart", "reload"])
@pytest.mark.disk_only
def test_after_snapshots_were_turned_off(serve, tmp_path, own_folder, how):
    swapper = serve({"a": llama()}, snapshots={"dir": str(tmp_path)} if own_folder else True)
    folder = tmp_path if own_folder else swapper.snapshot_dir.parent
    stored(swapper)
    swapper.chat("a", OTHER)
    swapper.write_config({"models": {"a": llama()}, "snapshots": False})
    swapper.restart() if how == "restart" else swapper.http.post("/api/reload")
    assert files_in(folder)
    assert forget(swapper).stdout == "Forgot 2 sessions.\n"
    stored(swapper)
    assert (swapper.stop(), files_in(folder)) == (0, [])


@pytest.mark.parametrize("before", [[], ["carol"]], ids=["no keys", "a key that has gone"])
@pytest.mark.disk_only
def test_conversations_that_are_nobodys_now(serve, before):
    swapper = serve({"a": llama()}, apiKeys=before, key="carol")
    stored(swapper)
    swapper.write_config({"models": {"a": llama()}, "apiKeys": ["alice", "bobby"]})
    swapper.key = "alice"
    swapper.restart()
    stored(swapper, headers=BOBBY)
    assert forget(swapper).stdout == "Forgot 1 session.\n"
    assert len(files_in(swapper.snapshot_dir.parent)) == 2
    assert swapper.chat("a", SECRET, BOBBY).cache == "restored"


@pytest.mark.parametrize("keys", [[], ["alice", "bobby"]], ids=["its RAM cache", "its slots"])
def test_without_snapshots_the_server_keeps_no_copy(serve, keys):
    swapper = serve({"a": llama()}, snapshots=False, apiKeys=keys, key="alice")
    for prompt in (SECRET, OTHER):
        swapper.chat("a", prompt)
    assert forget(swapper).returncode == 0
    assert swapper.chat("a", SECRET).reused < 20
    assert swapper.loads() == (1 if keys else 2)
