"""Snapshots that can be trusted: restarts, damage, other weights, limits and sharing."""

import contextlib
import shutil
import signal
import sys

import httpx
import psutil
import pytest

from tests.support.builds import script
from tests.support.servers import MODELS, ROOT, Reply, fake, llama, llama_command, wait_until
from tests.support.texts import prose

pytestmark = pytest.mark.disk_only
PROMPT = prose(1, 1000)
MODELS_AB = {"a": llama("tiny-a"), "b": llama("tiny-b")}


def saved(swapper, prompt=PROMPT):
    """Swap model a out after one prompt. Gives its answer and its snapshot."""
    answer = swapper.chat("a", prompt).text
    swapper.chat("b")
    return answer, wait_until(swapper.snapshots)[0]


def test_a_snapshot_outlives_swapper_and_is_private(serve):
    swapper = serve(MODELS_AB)
    answer, snapshot = saved(swapper)
    for path in (snapshot, snapshot.with_suffix(".json"), snapshot.parent, swapper.snapshot_dir):
        assert path.stat().st_mode & 0o077 == 0
    unfinished = snapshot.with_name("0123456789abcdef.kv")
    unfinished.write_bytes(snapshot.read_bytes()[:1000])  # as a SIGKILL in mid-write leaves it
    swapper.restart(signal.SIGKILL)
    assert not unfinished.exists()
    reply = swapper.chat("a", PROMPT)
    assert (reply.text, reply.cache, reply.evaluated) == (answer, "restored", 1)


def flip_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


DAMAGE = {
    "cut by a byte": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed in the middle": flip_the_middle,
    "deleted": lambda path: path.unlink(),
    "folder deleted": lambda path: shutil.rmtree(path.parents[2]),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_snapshot_means_evaluating_again(serve, damage):
    swapper = serve(MODELS_AB)
    answer, snapshot = saved(swapper)
    damage(snapshot)
    reply = swapper.chat("a", PROMPT)
    assert (reply.text, reply.cache, reply.reused) == (answer, "miss", 0)
    assert swapper.model("a")["loads"] == 2
    swapper.chat("b")
    assert swapper.chat("a", PROMPT).evaluated == 1


def behind_a_saboteur(tmp_path):
    """A model whose server ends at a restore, once for each line of the file that is given too."""
    (plan := tmp_path / "plan").touch()
    saboteur = ROOT / "tests/support/saboteur.py"
    command = llama_command("tiny-a", "-np 1 --slot-save-path ${SLOT_DIR} --cache-ram 0")
    return {"cmd": f"{sys.executable} -S {saboteur} {plan} {command}"}, plan


def test_a_server_that_fails_during_a_restore_costs_no_snapshot(serve, tmp_path):
    model, plan = behind_a_saboteur(tmp_path)
    hasty = {"PYTHONPATH": str(ROOT / "tests/support/hasty")}
    swapper = serve({"a": model}, env=hasty, stallTimeout=3)
    answer = swapper.chat("a", PROMPT).text
    for failure in ("die", "hang"):
        swapper.unload()
        plan.write_text(failure)
        reply = swapper.chat("a", PROMPT)
        assert (reply.text, reply.cache, plan.read_text()) == (answer, "restored", "")
    swapper.unload()
    (snapshot,) = wait_until(swapper.snapshots)
    plan.write_text("502")  # as from a proxy whose server is away
    assert (swapper.chat("a", PROMPT).cache, snapshot.exists()) == ("miss", True)


def test_a_snapshot_that_kills_its_server_is_set_aside_and_replaced(serve, tmp_path):
    model, plan = behind_a_saboteur(tmp_path)
    swapper = serve({"a": model})
    answer = swapper.chat("a", PROMPT).text
    swapper.unload()
    (snapshot,) = wait_until(swapper.snapshots)
    plan.write_text("die\n" * 9)
    assert swapper.post("a", PROMPT).status_code == 502
    reply = wait_until(lambda: (reply := swapper.post("a", PROMPT)).is_success and reply)
    assert Reply(reply).text == answer
    assert (len(plan.read_text().split()), snapshot.exists()) == (7, True)
    assert "set aside" in swapper.last_reason()
    plan.write_text("")
    swapper.restart()
    assert (swapper.chat("a", PROMPT).cache, snapshot.exists()) == ("restored", False)


def is_healthy(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(
            f"http://127.0.0.1:{port}/health", verify=False, trust_env=False
        ).is_success


def test_other_weights_under_the_same_name_never_restore(serve, bare, tmp_path):
    weights = tmp_path / "model.gguf"
    shutil.copy2(MODELS / "tiny-a.gguf", weights)
    swapper = serve({"a": llama(weights), "b": llama("tiny-b")})
    saved(swapper)
    before = weights.stat()
    weights.write_bytes((MODELS / "tiny-b.gguf").read_bytes())
    shutil.copystat(MODELS / "tiny-a.gguf", weights)
    assert (weights.stat().st_size, weights.stat().st_mtime_ns) == (
        before.st_size,
        before.st_mtime_ns,
    )
    reply = swapper.chat("a", PROMPT)
    assert (reply.text, reply.reused) == (bare("tiny-b").chat("a", PROMPT).text, 0)


def test_weights_replaced_during_a_load_never_get_the_old_ones_cache(
    serve, threads, gate, tmp_path
):
    weights, newer = tmp_path / "model.gguf", tmp_path / "newer.gguf"
    shutil.copy(MODELS / "tiny-a.gguf", weights)
    shutil.copy(MODELS / "tiny-b.gguf", newer)
    wait = f'case "$*" in *--port*) until [ -e {gate} ]; do sleep 0.01; done;; esac'
    program = script(tmp_path / "llama-server", f'{wait}\nexec llama-server "$@"')
    swapper = serve({"a": {"cmd": f"{program.parent}/{llama_command(weights)}"}})
    first, itself = threads.submit(swapper.chat, "a", PROMPT), psutil.Process(swapper.process.pid)
    wait_until(swapper.model_processes)
    itself.suspend()  # so that the file changes after the server has read it, and before it looks
    gate.touch()
    wait_until(lambda: is_healthy(swapper.start_port))
    newer.replace(weights)
    itself.resume()
    assert first.result().text
    assert "changed while it was loading" in str(swapper.model("a"))
    swapper.unload()
    assert swapper.chat("a", PROMPT).reused == 0


@pytest.mark.parametrize(
    "change", [{"flags": "--rope-freq-base 500"}, {"env": ["LLAMA_ARG_ROPE_FREQ_BASE=500"]}]
)
def test_a_changed_setting_never_restores(serve, change):
    swapper = serve(MODELS_AB)
    saved(swapper)
    swapper.write_config({"models": {"a": llama("tiny-a", **change)}})
    swapper.restart()
    assert swapper.chat("a", PROMPT).reused == 0


def test_max_size_holds_and_the_oldest_go_first(serve):
    swapper = serve({"a": llama(flags="-np 1")}, snapshots={"maxSize": "1200KiB"})
    prompts = [prose(number, 1000) for number in range(6)]  # 530 KiB each
    for prompt in prompts:
        swapper.chat("a", prompt)
        assert swapper.status()["snapshots"]["bytes"] <= 1200 << 10
    wait_until(lambda: len(list(swapper.snapshot_dir.glob("*/*.kv"))) == 2)
    assert swapper.chat("a", prompts[4]).cache == "restored"
    assert swapper.chat("a", prompts[0]).cache == "miss"


def test_only_what_changed_is_written_and_superseded_snapshots_go(serve):
    swapper = serve(MODELS_AB)
    chat = [{"role": "user", "content": PROMPT}]
    for _ in range(3):
        chat += [
            {"role": "assistant", "content": swapper.chat("a", chat).text},
            chat[0] | {"content": "On."},
        ]
        swapper.chat("b")
    before = swapper.status()["snapshots"]
    assert before["count"] == 2
    swapper.chat("a", chat[:-2])
    swapper.chat("b")
    assert swapper.status()["snapshots"] == before


def test_ttl_deletes_unused_snapshots(serve):
    swapper = serve(MODELS_AB, snapshots={"ttl": "300ms"})
    swapper.chat("a", PROMPT)
    swapper.chat("b")
    assert swapper.status()["snapshots"]["bytes_written"] > 0
    wait_until(lambda: not list(swapper.snapshot_dir.glob("*/*")))
    assert swapper.chat("a", PROMPT).cache == "miss"


def test_a_failed_write_fails_no_request(serve):
    # A file-size limit makes llama-server's write fail as a full disk does.
    command = llama("tiny-a", "--slot-save-path ${SLOT_DIR}")["cmd"]
    swapper = serve(
        MODELS_AB | {"a": {"cmd": f"sh -c 'trap \"\" XFSZ; ulimit -f 100; exec {command}'"}}
    )
    answer = swapper.chat("a", PROMPT).text
    swapper.chat("b")
    swapper.wait_for_log("was not kept")
    assert "was not kept" in swapper.model("a")["snapshots"]["reason"]
    assert swapper.chat("a", PROMPT).text == answer
    wait_until(lambda: len(list(swapper.snapshot_dir.glob("*/*.kv"))) == 1)  # model b's


def test_an_unwritable_folder_is_only_a_warning(serve, tmp_path):
    (tmp_path / "file").touch()
    swapper = serve(MODELS_AB, snapshots={"dir": str(tmp_path / "file/below")})
    swapper.chat("a", PROMPT)
    assert swapper.chat("a", PROMPT).evaluated == 1
    assert "can't be written" in swapper.model("a")["snapshots"]["reason"]


def test_turned_off_nothing_is_written(serve):
    swapper = serve(MODELS_AB, snapshots=False)
    swapper.chat("a", PROMPT)
    swapper.chat("b")
    assert swapper.stop() == 0
    assert not swapper.snapshot_dir.exists()


def test_two_swappers_do_not_harm_each_others_files(serve, tmp_path):
    shared = {"dir": str(tmp_path / "shared")}
    first = serve(MODELS_AB, snapshots=shared)
    first.chat("a", PROMPT)
    first.chat("b")
    second = serve(MODELS_AB, snapshots=shared | {"maxSize": "600KiB"})
    for number in range(3):
        second.chat("a", prose(10 + number, 1000))
        second.chat("b")
    second.cli("sessions", "forget", "--all").check_returncode()
    assert first.chat("a", PROMPT).evaluated == 1


@pytest.mark.skipif(sys.platform != "linux", reason="counts a process's reads")
def test_damage_after_the_early_check_is_still_seen(serve, threads, gate):
    swapper = serve({"a": llama("tiny-a"), "b": fake()})
    answer, snapshot = saved(swapper)
    with swapper.stream("b", gate=str(gate)):
        before, waiting = swapper.bytes_read(), threads.submit(swapper.chat, "a", PROMPT)
        size = snapshot.stat().st_size
        wait_until(lambda: swapper.bytes_read() - before >= size, "the snapshot to be checked")
        flip_the_middle(snapshot)
    assert (waiting.result().text, waiting.result().cache) == (answer, "miss")


def test_idle_slots_are_saved_while_others_drain(serve, threads):
    swapper = serve({"a": llama("tiny-a", "-c 16384 -np 2"), "b": fake()})
    swapper.chat("a", PROMPT)
    with swapper.stream("a", max_tokens=8000):
        threads.submit(swapper.post, "b")
        wait_until(swapper.snapshots)
        assert swapper.model("a")["in_flight"] == 1
