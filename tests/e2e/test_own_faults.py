"""A fault in swapper stays in its job, and signals do what they say at any moment."""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections import Counter

import httpx
import pytest

from tests.support.forking import Limits
from tests.support.servers import ROOT, Swapper, fake, is_running, llama, wait_until
from tests.support.texts import prose

MODELS = {"a": llama("tiny-a", "-np 1"), "b": llama("tiny-b")}


@pytest.fixture
def faulty(tmp_path, gate, request):
    """Starts a swapper in which a function raises while the gate exists."""
    with contextlib.ExitStack() as stack:

        def start(function):
            env = {"FAULTY": f"swapper.{function}", "FAULTY_WHILE": str(gate)}
            env["PYTHONPATH"] = str(ROOT / "tests/support/faulty")
            ram = not request.node.get_closest_marker("disk_only")
            swapper = Swapper(tmp_path / "swapper", {"models": MODELS}, env=env, ram=ram)
            return stack.enter_context(contextlib.closing(swapper))

        yield start


def check_counted_and_recovered(swapper, gate):
    swapper.wait_for_log("goes on after a fault in .*injected")
    gate.unlink()
    assert swapper.status()["totals"]["faults"] > 0
    assert "swapper_faults_total{job=" in swapper.http.get("/metrics").text
    for name in "aba":
        reply = swapper.chat(name, prose(9, 300))
    assert (reply.cache, swapper.stop()) == ("restored", 0)


UNSEEN = [
    "memory.accountant.Accountant.write",
    "memory.meter.Meter.sample",
    "memory.needs.gather",
    "system.host.read",
    pytest.param("cache.snapshots.files.commit", marks=pytest.mark.disk_only),
    pytest.param("cache.snapshots.files.stamp_if_intact", marks=pytest.mark.disk_only),
    "cache.snapshots.ram_folder.RamFolder.room",
    "cache.snapshots.room.Room.trim",
]


@pytest.mark.parametrize("function", UNSEEN)
def test_a_fault_in_the_background_fails_no_request(faulty, gate, function):
    swapper = faulty(function)
    gate.touch()
    for name in "aba":
        assert swapper.chat(name, prose(1, 300)).text
    check_counted_and_recovered(swapper, gate)


@pytest.mark.parametrize(
    ("function", "route", "code"),
    [
        ("cache.slots.placement.Placer.place", "/v1/chat/completions", "internal_error"),
        ("api.dialects.replies.ReplyReader.read", "/v1/chat/completions", "internal_error"),
        ("engines.llama.command.launching.fill_in", "/v1/chat/completions", "model_failed"),
        ("config.reader.read_draft", "/api/reload", "internal_error"),
    ],
)
def test_the_request_concerned_gets_a_clear_error(faulty, gate, function, route, code):
    swapper = faulty(function)
    gate.touch()
    swapper.process.send_signal(signal.SIGHUP)
    error = swapper.http.post(route, json=swapper.body("a")).json()["error"]
    assert (error["code"], "RuntimeError" in error["message"]) == (code, True)
    check_counted_and_recovered(swapper, gate)


@pytest.mark.parametrize("waiting", [fake(), llama()], ids=["all at once", "in slots"])
def test_more_clients_than_descriptors_behind_a_swap(serve, gate, waiting):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    limited = Limits(descriptors=1024)
    swapper = serve({"a": fake(), "b": waiting}, prefix=limited)
    swapper.expected_fault = "Too many open files"

    async def ask(reader, writer):
        with contextlib.closing(writer):
            return int((await reader.readline()).split()[1])

    async def crowd():
        asking = []
        for _ in range(1100):
            sent = swapper.send_only("b", max_tokens=1)
            asking.append(asyncio.create_task(ask(*await asyncio.open_connection(sock=sent))))
            if len(asking) % 50 == 0:
                swapper.http.get("/health").raise_for_status()
        assert "ulimit -n" in swapper.post("b").text
        gate.touch()
        return Counter(await asyncio.gather(*asking))

    with swapper.stream("a", gate=str(gate)) as stream:
        statuses = asyncio.run(crowd())
        assert stream.rest()[-1] == "[DONE]"
    assert (statuses.keys(), statuses[200] > 850) == ({200, 429}, True)
    assert (swapper.chat("a").text, swapper.loads()) == ("x" * 8, 3)


def test_idle_connections_that_take_every_descriptor_end_nothing(serve, gate):
    limited = Limits(descriptors=128)
    swapper = serve({"a": fake(), "b": llama()}, prefix=limited)
    swapper.expected_fault = "Too many open files"
    with swapper.stream("a", gate=str(gate)) as stream, swapper.send_only("b") as waiting:
        swapper.wait_for("a", state="draining")
        with contextlib.ExitStack() as idle:
            for _ in range(150):
                idle.enter_context(swapper.connection())
            swapper.wait_for_log("Too many open files")
            gate.touch()
            assert stream.rest()[-1] == "[DONE]"
        assert waiting.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("model", [llama(), fake()], ids=["in its save", "in its stop"])
def test_a_second_signal_ends_a_shutdown_that_a_frozen_model_holds_up(serve, model):
    swapper = serve({"a": model}, stallTimeout=0, unloadTimeout=600)
    swapper.chat("a", prose(1, 300))
    (frozen,) = swapper.model_processes()
    frozen.suspend()
    swapper.process.terminate()
    swapper.wait_for("a", state="stopping")
    assert (swapper.stop(), is_running(frozen)) == (0, False)


def test_a_sighup_during_the_start_is_a_reload(tmp_path):
    os.mkfifo(config := tmp_path / "config")  # so that the start waits for this test
    command = [sys.executable, "-m", "swapper", "serve", "--config", config, "--listen", "0"]
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as swapper:
        try:
            with config.open("w") as early:
                swapper.send_signal(signal.SIGHUP)
                config.unlink()
                config.write_text("models: {later: {cmd: 'true ${PORT}'}}")
                early.write("models: {}")
            url = next(line for line in swapper.stdout if "listening" in line).split()[-3]
            wait_until(lambda: "later" in httpx.get(f"{url}/v1/models", trust_env=False).text)
        finally:
            swapper.kill()
