"""Snapshots in RAM: when they go to the disk, whom they give way to, and that none is left."""

import shutil
import signal
import threading

import pytest

from tests.support.builds import script
from tests.support.disks import ram_taken, small_disk
from tests.support.servers import ROOT, assistant, fake, is_running, llama, user, wait_until
from tests.support.texts import prose

KIB, MIB = 1 << 10, 1 << 20
PROMPT = prose(1, 1000)  # its snapshot takes 530 KiB
MODELS_AB = {"a": llama("tiny-a"), "b": llama("tiny-b")}


@pytest.fixture
def ram(tmp_path):
    """It stands in for /dev/shm, so that a test sees only its own files."""
    (folder := tmp_path / "ram").mkdir()
    return folder


def in_ram(swapper):
    return swapper.status()["snapshots"]["memory"]


def on_disk(swapper):
    return list(swapper.snapshot_dir.glob("*/*"))


def take_turns(swapper, chat, turns):
    for _ in range(turns):
        reply = swapper.chat("a", chat)
        chat += [assistant(reply.text), user("On.")]
        swapper.chat("b")
    return reply


def test_swaps_write_nothing_to_the_disk_and_a_shutdown_only_the_last_turn(serve, bare):
    swapper, chat = serve(MODELS_AB), [user(PROMPT)]
    reply = take_turns(swapper, chat, 4)
    assert (reply.cache, reply.reused > 1000) == ("restored", True)
    assert bare("tiny-a").agrees("a", chat[:-2], reply.text)
    assert (swapper.status()["snapshots"]["bytes_written"], on_disk(swapper)) == (0, [])
    assert in_ram(swapper)["count"] == 2
    assert "in RAM. Written to the disk: 0" in swapper.cli("status").stdout
    swapper.restart()
    assert len(swapper.snapshots()) == 2
    assert swapper.chat("a", chat).reused > reply.reused


def test_after_a_sigkill_nothing_is_left_in_ram_and_the_disks_turn_is_reused(serve, ram):
    swapper, chat = serve(MODELS_AB, snapshots={"memoryDir": str(ram)}), [user(PROMPT)]
    take_turns(swapper, chat, 1)
    swapper.restart()
    take_turns(swapper, chat, 2)
    assert ram_taken(ram) > 500 * KIB
    assert all(folder.stat().st_mode & 0o077 == 0 for folder in ram.iterdir())
    swapper.stop(signal.SIGKILL)
    wait_until(lambda: not list(ram.iterdir()))
    swapper.start()
    assert swapper.chat("a", chat).reused > 1000


def test_what_is_left_when_the_watchdog_dies_too_goes_at_the_next_start(serve, ram):
    settings = {"snapshots": {"memoryDir": str(ram)}}
    killed, other = serve(MODELS_AB, **settings), serve(MODELS_AB, **settings)
    for swapper in (killed, other):
        take_turns(swapper, [user(PROMPT)], 1)
    (ram / "swapper-snapshots-mine").mkdir()
    link = next(killed.snapshot_dir.glob("*/")) / "0123456789abcdef.ram"
    link.symlink_to(next(ram.glob("*/*/*.kv")))
    killed.process.send_signal(signal.SIGSTOP)
    for process in (children := killed.descendants()):
        process.kill()
    killed.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))
    assert len(list(ram.iterdir())) == 3
    killed.start()
    assert (len(list(ram.iterdir())), link.is_symlink()) == (2, False)
    assert other.chat("a", PROMPT).cache == "restored"


@pytest.mark.parametrize("model", ["tiny-a", "tiny-hybrid"])
def test_it_stays_within_its_size_and_the_oldest_go_to_the_disk(serve, ram, threads, model):
    snapshots = {"memory": "1200KiB", "memoryDir": str(ram)}
    swapper = serve({"a": llama(model, "-np 1 --cache-ram 0")}, snapshots=snapshots)
    done, prompts = threading.Event(), [prose(number, 1000) for number in range(7)]
    watching = threads.submit(lambda: max(ram_taken(ram) for _ in iter(done.is_set, True)))
    try:
        for prompt in prompts:
            swapper.chat("a", prompt)
        replies = [swapper.chat("a", prompt) for prompt in prompts]
    finally:
        done.set()
    assert 0 < watching.result() <= 1200 * KIB
    assert all(reply.reused > 900 for reply in replies)
    assert swapper.status()["snapshots"]["bytes_written"] > 0


def test_a_file_that_outgrows_the_tier_goes_to_the_disk(serve, ram, tmp_path):
    """Behind a script, nothing tells its size before its first save."""
    command = llama("tiny-a", "--slot-save-path ${SLOT_DIR}")["cmd"].removeprefix("llama-server")
    wrapper = script(tmp_path / "serve", 'exec llama-server "$@"')
    models = MODELS_AB | {"a": {"cmd": f"{wrapper} {command}"}}
    swapper = serve(models, snapshots={"memory": "100KiB", "memoryDir": str(ram)})
    take_turns(swapper, [user(PROMPT)], 1)
    assert swapper.chat("a", PROMPT).cache == "restored"
    assert ram_taken(ram) <= 100 * KIB


def test_with_room_for_one_the_snapshot_that_is_next_stays(serve):
    swapper = serve(MODELS_AB, snapshots={"memory": "800KiB"})
    chats = {name: [user(PROMPT)] for name in "ab"}
    for name in "ababab":
        reply = swapper.chat(name, chats[name])
        chats[name] += [assistant(reply.text), user("On.")]
    assert reply.cache == "restored"
    assert (
        swapper.status()["snapshots"]["bytes_written"] < 3 * 530 * KIB
    )  # b's two, and none of a's


def test_an_idle_snapshot_moves_to_the_disk(serve):
    swapper = serve(MODELS_AB, snapshots={"flushAfter": "200ms"})
    take_turns(swapper, [user(PROMPT)], 1)
    wait_until(lambda: any(path.stat().st_size > 500 * KIB for path in swapper.snapshots()))
    swapper.restart(signal.SIGKILL)
    assert swapper.chat("a", PROMPT).evaluated == 1


def test_it_gives_way_before_a_model_starts(serve, threads, gate):
    models = {
        "a": llama(flags="-np 1", vram="500MiB"),
        "big": fake(f"--load-gate {gate}", vram="1000MiB"),
    }
    swapper = serve(models, budget={"host": "1000MiB"})
    swapper.chat("a", PROMPT)
    swapper.chat("a", prose(2, 1000))
    host = swapper.status()["memory"]["host"]
    assert (host["used"], host["snapshots"] > 500 * KIB) == (500 * MIB, True)
    loading = threads.submit(swapper.chat, "big")
    wait_until(lambda: swapper.model("big")["state"] == "starting" and swapper.model_processes())
    assert in_ram(swapper)["bytes"] == 0
    gate.touch()
    loading.result()
    assert swapper.chat("a", PROMPT).cache == "restored"


def test_it_gives_way_to_other_programs(serve, tmp_path):
    env = {"PYTHONPATH": str(ROOT / "tests/support/crowded")}
    swapper = serve(MODELS_AB, env=env | {"RAM_IS_FULL": str(tmp_path / "full")})
    take_turns(swapper, [user(PROMPT)], 1)
    assert in_ram(swapper)["bytes"] > 0
    (tmp_path / "full").touch()
    wait_until(lambda: in_ram(swapper)["bytes"] == 0)
    assert swapper.chat("a", PROMPT).cache == "restored"


@pytest.mark.parametrize("kind", ["missing", "small"])
def test_with_no_usable_folder_it_says_so_and_uses_the_disk(serve, tmp_path, kind):
    prefix = small_disk(tmp_path / "shm") if kind == "small" else ()
    if kind == "small" and not prefix:
        pytest.skip("this system has no user namespaces")
    swapper = serve(MODELS_AB, snapshots={"memoryDir": str(tmp_path / "shm")}, prefix=prefix)
    cause = "holds only 16 MiB" if prefix else "is not a folder"
    assert f"Snapshots go to the disk, as {tmp_path / 'shm'} {cause}" in swapper.log
    assert cause in swapper.cli("status").stdout
    take_turns(swapper, [user(PROMPT)], 1)
    wait_until(swapper.snapshots)
    assert swapper.chat("a", PROMPT).cache == "restored"


@pytest.mark.parametrize("damage", ["changed", "deleted"])
def test_damage_in_ram_means_evaluating_again(serve, ram, damage):
    swapper, chat = serve(MODELS_AB, snapshots={"memoryDir": str(ram)}), [user(PROMPT)]
    answer = take_turns(swapper, chat, 1).text
    if damage == "deleted":
        shutil.rmtree(next(ram.iterdir()))
    else:
        with max(ram.glob("*/*/*"), key=lambda path: path.stat().st_size).open("r+b") as file:
            file.seek(200_000)
            file.write(b"\xff" * 64)
    reply = swapper.chat("a", PROMPT)
    assert (reply.text, reply.reused) == (answer, 0)
    swapper.chat("b")
    assert swapper.chat("a", PROMPT).evaluated == 1
    assert swapper.status()["snapshots"]["bytes_written"] == 0


def test_forgetting_empties_ram(serve, ram):
    swapper = serve(MODELS_AB, snapshots={"memoryDir": str(ram)})
    take_turns(swapper, [user(PROMPT)], 1)
    assert swapper.cli("sessions", "forget", "--all").returncode == 0
    assert list(ram.glob("*/*/*")) == []
    swapper.restart()
    assert swapper.chat("a", PROMPT).reused == 0


def test_an_idle_model_is_saved_ahead_so_that_its_swap_saves_nothing(serve):
    swapper = serve(MODELS_AB, logLevel="debug")
    swapper.chat("a", PROMPT)
    swapper.wait_for_log(r"a: snapshot saved .* ram")
    assert swapper.states()["a"] == "ready"
    swapper.chat("b")
    assert swapper.log.count("a: snapshot saved") == 1
    assert swapper.chat("a", PROMPT).evaluated == 1


def test_only_a_load_for_a_waiting_request_skips_its_warm_up(serve):
    swapper = serve(MODELS_AB | {"own": llama(flags="--warmup")})

    def skips():
        skipped = "--no-warmup" in swapper.model_processes()[0].cmdline()
        swapper.unload()
        return skipped

    assert [swapper.chat(name) and skips() for name in ("a", "a", "own")] == [False, True, False]
    swapper.http.post("/api/models/load/a").raise_for_status()
    assert not skips()


def test_a_shutdown_writes_only_the_newest_that_the_disk_may_hold(serve):
    swapper = serve({"a": llama(flags="-np 1")}, snapshots={"maxSize": "1200KiB"}, logLevel="debug")
    for number in range(5):
        swapper.chat("a", prose(number, 1000))
    swapper.stop()
    assert swapper.log.count("snapshot written") == 2
    swapper.start()
    assert [swapper.chat("a", prose(n, 1000)).cache for n in (3, 2)] == ["restored", "miss"]


def test_saving_ahead_keeps_no_more_than_a_swap_would_have(serve):
    swapper = serve(MODELS_AB, logLevel="debug")
    for saves, length in enumerate((8, 4), 1):  # a reply, and the same regenerated
        swapper.chat("a", PROMPT, max_tokens=length)
        swapper.wait_for_log(f"(?s)(a: snapshot saved.*){{{saves}}}")
    assert in_ram(swapper)["count"] == 1
