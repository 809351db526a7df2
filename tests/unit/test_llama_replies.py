"""What is made of replies that a healthy llama-server of these builds never gives."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import anyio
import httpx
import pytest

from swapper.config.command import split_command
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.server.client import LlamaClient
from swapper.engines.llama.server.probe import SnapshotProbe, probe
from swapper.engines.readiness import Readiness
from swapper.system.machine import ThisMachine

URL = "http://127.0.0.1:1"
PROPS = {"total_slots": 2, "default_generation_settings": {"n_ctx": 100}}
pytestmark = pytest.mark.respx(base_url=URL)


MACHINE = ThisMachine(watchdog=None)


def client(fell_silent=None):
    started = ReadyProcess(None, None, 0, URL, 1, MACHINE, fell_silent)
    return LlamaClient(started, {"authorization": "Bearer k"})


def probed(command):
    flags = Flags.of(Model(cmd=split_command(command)))
    return anyio.run(lambda: probe(client(), flags, ram_cache_off=False))


FAILURES = {
    "its own words": (httpx.Response(500, json={"error": {"message": "full"}}), "gave 500: full"),
    "a proxy's page": (httpx.Response(502, text="<html>"), "gave 502"),
    "an error of another shape": (httpx.Response(400, json={"error": "no"}), "gave 400"),
    "an answer of another shape": (httpx.Response(200, json={"n_saved": "x"}), "gave 200"),
}


@pytest.mark.parametrize(("reply", "ending"), FAILURES.values(), ids=FAILURES)
def test_a_failed_call_says_what_the_server_did(respx_mock, reply, ending):
    respx_mock.post("/slots/1?action=save", headers={"authorization": "Bearer k"}).mock(reply)
    with pytest.raises(EngineError) as failed:
        anyio.run(client().save, 1, "a.kv")
    assert (str(failed.value).endswith(ending), failed.value.status) == (True, reply.status_code)


@pytest.mark.parametrize(("error", "silences"), [(httpx.ReadTimeout, 1), (httpx.ReadError, 0)])
def test_only_silence_is_reported_as_a_hang(respx_mock, error, silences):
    respx_mock.get("/slots").mock(side_effect=error)
    fell_silent = asyncio.Event()
    with pytest.raises(EngineError) as failed:
        anyio.run(client(fell_silent).look)
    assert (failed.value.status, fell_silent.is_set()) == (0, silences)


OTHERS = {
    "no such route": httpx.Response(404),
    "a page for every path": httpx.Response(200, text="<html>"),
    "other properties": httpx.Response(200, json={"name": "x"}),
    "router mode, which has no slots": httpx.Response(200, json=PROPS | {"total_slots": 0}),
}


@pytest.mark.parametrize("reply", OTHERS.values(), ids=OTHERS)
def test_another_server_is_not_taken_for_llama_server(respx_mock, reply):
    respx_mock.get("/props").mock(reply)
    assert probed("./start.sh") is None


def test_a_dying_llama_server_is_not_taken_for_another_server(respx_mock):
    respx_mock.get("/props").mock(side_effect=httpx.ConnectError)
    assert probed("./start.sh") is None
    with pytest.raises(EngineError):
        probed("llama-server")


POOLS = {
    "slots of their own": ('data: {"data": {"memory": {"n_ctx": 200}}}\n\n', None),
    "a pool that they share": ('data: {}\n\ndata: {"data": {"memory": {"n_ctx": 150}}}\n\n', 150),
    "in doubt, the least": ('data: {"data": {"memory": null}}\n\n', 100),
}


@pytest.mark.parametrize(("events", "pool"), POOLS.values(), ids=POOLS)
def test_a_hidden_server_is_asked_for_its_pool(respx_mock, events, pool):
    respx_mock.get("/props").respond(json=PROPS)
    respx_mock.get("/models/sse").respond(text=events)
    respx_mock.route().respond(404)
    assert probed("./start.sh").pool == pool


@pytest.mark.parametrize(("status", "reason"), [(501, "can't save slots"), (403, "don't work")])
def test_slot_routes_that_are_refused_turn_snapshots_off(respx_mock, tmp_path, status, reason):
    respx_mock.post("/slots/0?action=erase").respond(status)
    found = Capabilities(1, 100, None)
    result = anyio.run(
        SnapshotProbe(client(), Flags.of(Model()), tmp_path, None, Model(cmd=("x",))).run, found
    )
    assert reason in result.no_snapshots_reason
    assert replace(result, no_snapshots_reason=None) == found


def test_a_server_is_ready_only_once_it_answers_200(respx_mock):
    replies = [httpx.ConnectError, httpx.Response(503), httpx.Response(200)]
    route = respx_mock.get("/health").mock(side_effect=replies)
    launch = SimpleNamespace(url=URL, health_path="/health", key=None)
    assert (anyio.run(Readiness(MACHINE).wait, launch), route.call_count) == (URL, 3)
