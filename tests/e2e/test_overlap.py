"""A swap's slow reading and writing happen while something else is waited for."""

import sys

import psutil
import pytest

from tests.support.servers import drop_from_page_cache, fake, llama, llama_command, wait_until
from tests.support.texts import prose

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts a process's reads")
SIZE = 64 << 20


def bytes_read(swapper):
    """With those of its children that have ended, which for a fake are few."""
    return psutil.Process(swapper.process.pid).io_counters().read_chars


def from_disk(swapper):
    """With what the kernel reads ahead for it, which varies around a third of a file."""
    return psutil.Process(swapper.process.pid).io_counters().read_bytes


@pytest.fixture
def weights(tmp_path):
    """A file that the fake server is given and never reads."""
    path = tmp_path / "weights.gguf"
    path.write_bytes(bytes(SIZE))
    drop_from_page_cache(path)
    return path


def test_the_next_weights_are_read_during_a_drain(serve, threads, gate, weights):
    swapper = serve({"a": fake(), "b": fake(f"--weights {weights}")})
    with swapper.stream("a", gate=str(gate)) as stream:
        before, waiting = from_disk(swapper), threads.submit(swapper.chat, "b")
        wait_until(lambda: from_disk(swapper) - before > SIZE / 2, "the weights to be read")
        assert swapper.states() == {"a": "draining", "b": "stopped"}
        gate.touch()
        stream.rest()
    assert waiting.result().text


def test_the_editors_weights_are_read_before_it_is_asked_for(serve, gate, weights):
    swapper = serve({"architect": fake(), "editor": fake(f"--weights {weights}")})
    for name in ("architect", "editor"):
        swapper.chat(name)
    drop_from_page_cache(weights)
    before = from_disk(swapper)
    with swapper.stream("architect", gate=str(gate)):
        wait_until(lambda: from_disk(swapper) - before > SIZE / 2, "the weights to be read")
        assert swapper.states() == {"architect": "ready", "editor": "stopped"}


@pytest.mark.disk_only
def test_idle_slots_are_saved_while_another_drains(serve):
    swapper = serve({"a": llama("tiny-a", "-np 2 -c 65536"), "b": fake()})
    swapper.chat("a", prose(1, 300))
    with swapper.stream("a", max_tokens=30_000, ignore_eos=True), swapper.send_only("b"):
        wait_until(swapper.snapshots, "the idle slot to be saved")
        assert swapper.model("a").items() >= {"state": "draining", "in_flight": 1}.items()


@pytest.mark.parametrize(("is_damaged", "cache"), [(False, "restored"), (True, "miss")])
@pytest.mark.disk_only
def test_a_snapshot_is_checked_during_the_load_and_again_if_it_changes(
    serve, threads, gate, is_damaged, cache
):
    command = llama_command("tiny-wide", "-c 256 --slot-save-path ${SLOT_DIR}")
    gated = f"sh -c 'until [ -e {gate} ]; do sleep 0.01; done; exec {command}'"
    swapper, prompt = serve({"a": {"cmd": gated}, "b": fake()}), prose(1, 100)
    gate.touch()
    swapper.chat("a", prompt, max_tokens=1)
    swapper.chat("b")
    (snapshot,) = wait_until(swapper.snapshots)
    gate.unlink()
    before, size = bytes_read(swapper), snapshot.stat().st_size
    reply = threads.submit(swapper.chat, "a", prompt, max_tokens=1)
    wait_until(lambda: bytes_read(swapper) - before >= size, "the snapshot to be read")
    if is_damaged:
        snapshot.write_bytes(snapshot.read_bytes()[:-4] + b"\1\2\3\4")
    gate.touch()
    assert reply.result().cache == cache
    assert is_damaged or bytes_read(swapper) - before < 2 * size
