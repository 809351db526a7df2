"""Giving the memory back for a while, and a default model that returns by itself."""

import signal
import time

import pytest

from tests.support.servers import ROOT, fake, llama, wait_until
from tests.support.texts import prose

PROMPT = prose(1, 1000)
IMPATIENT = {"PYTHONPATH": str(ROOT / "tests/support/impatient")}


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_pause_finishes_replies_refuses_the_waiting_and_frees_everything(serve, threads, gate):
    swapper = serve({"a": llama(), "slow": fake("--slots 1", resident=True)})
    swapper.chat("a", PROMPT)
    with swapper.stream("slow", gate=str(gate)) as running:
        queued = threads.submit(swapper.post, "slow")
        swapper.wait_for("slow", queued=1)
        pausing = threads.submit(swapper.cli, "pause", "--for", "2h")
        assert code_of(queued.result()) == code_of(refused := swapper.post("a")) == (503, "paused")
        assert 7100 < int(refused.headers["retry-after"]) <= 7200
        assert time.strftime("until %Y-%m-%d", time.localtime(time.time() + 7200)) in refused.text
        assert not pausing.done()
        gate.touch()
        assert running.rest()[-1] == "[DONE]"
    assert "its memory is free" in pausing.result().stdout
    assert (swapper.model_processes(), swapper.status()["snapshots"]["memory"]["bytes"]) == ([], 0)
    assert swapper.http.get("/health").status_code == 200
    assert "It is paused until" in swapper.cli("status").stdout
    assert swapper.cli("resume").returncode == 0
    assert swapper.chat("a", PROMPT).evaluated == 1


def test_a_pause_outlasts_a_reload_and_a_restart_and_then_preloads(serve):
    swapper = serve({"a": fake()}, hooks={"on_startup": {"preload": ["a"]}})
    assert swapper.http.post("/api/pause").json()["paused_until"] is None
    swapper.http.post("/api/reload").raise_for_status()
    assert code_of(swapper.post("a")) == (503, "paused")
    swapper.restart(signal.SIGKILL)
    assert code_of(refused := swapper.post("a")) == (503, "paused")
    assert ("retry-after" in refused.headers, swapper.model_processes()) == (False, [])
    swapper.http.post("/api/resume").raise_for_status()
    swapper.wait_for("a", state="ready")
    swapper.restart()
    assert swapper.chat("a").text


def test_a_pause_ends_by_itself_and_a_bad_length_changes_nothing(serve):
    swapper = serve({"a": fake()})
    for body in ({"for": "soon"}, {"for": 0}, {"for": "-1h"}, {"for": 1e30}, {"four": "2h"}, []):
        assert code_of(swapper.http.post("/api/pause", json=body)) == (400, "invalid_request")
    assert not swapper.status()["paused"]
    swapper.http.post("/api/pause", json={"for": "100ms"}).raise_for_status()
    wait_until(lambda: swapper.post("a").status_code == 200)


def test_a_cluster_serves_on_from_the_node_that_is_not_paused(cluster):
    paused, other = cluster.start({"a": fake()}, {"a": fake()})
    paused.http.post("/api/pause").raise_for_status()
    for door in (paused, other, other):
        assert door.chat("a").headers["x-swapper-node"] == other.name


def test_the_default_returns_with_its_last_conversation(serve):
    models = {"chat": llama(preload="idle"), "other": fake(ttl="100ms")}
    swapper = serve(models, env=IMPATIENT)
    swapper.wait_for("chat", state="ready", loads=1)
    swapper.chat("chat", prose(2, 500))
    swapper.chat("chat", PROMPT)
    swapper.chat("other")
    swapper.wait_for("chat", state="ready", loads=2)
    wait_until(lambda: any(slot["tokens"] > 1000 for slot in swapper.model("chat")["slots"]))
    reply = swapper.chat("chat", PROMPT)
    assert (reply.cache, reply.evaluated) == ("slot", 1)


@pytest.mark.parametrize("budget", [None, "2GiB"], ids=["in its way", "beside it"])
def test_a_request_never_waits_for_the_defaults_load(serve, gate, budget):
    chat = fake(f"--load-gate {gate}", preload="idle", vram="100MiB")
    swapper = serve({"chat": chat, "other": fake(vram="100MiB")}, budget=budget, env=IMPATIENT)
    swapper.wait_for("chat", state="starting")
    assert swapper.chat("other").text
    swapper.wait_for_log("chat: stopped")


def test_another_value_of_preload_is_only_a_warning(serve):
    swapper = serve({"a": fake(preload=True), "b": fake(preload="idle")}, env=IMPATIENT)
    swapper.wait_for("b", state="ready")
    assert "has no effect. Write idle" in swapper.log
