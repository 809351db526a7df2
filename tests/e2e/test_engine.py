"""The engine interface, asked of the real llama-server and of servers that are not one."""

import contextlib
import json
import re
import shlex
import shutil

import anyio
import httpx
import psutil
import pytest

from swapper.config.command import split_command
from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.engines import engine_for
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess, Setup
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import fit_params
from swapper.engines.llama.memory.memory_use import from_headers, read_files
from swapper.engines.readiness import Readiness
from swapper.system.machine import ThisMachine
from tests.support.builds import IS_OLD
from tests.support.servers import MODELS, ROOT, fake, free_port, llama, llama_command, user
from tests.support.texts import prose


def with_server(command, folder, check):
    async def run():
        engine = engine_for(Model(cmd=split_command(command)))
        setup = Setup(free_port(), folder, snapshots=not engine.why_no_snapshots(), can_write=True)
        start = engine.plan(setup)
        with ThisMachine.guarded() as machine:
            async with contextlib.AsyncExitStack() as stack:
                child = await machine.spawn(start.launch.command)
                stack.push_async_callback(child.close)
                url = await Readiness(machine).wait(start.launch)
                silent = anyio.Event()
                started = ReadyProcess(setup, start.launch, child.pid, url, 30, machine, silent)
                await check(await start.connect(started))
                assert not silent.is_set()

    anyio.run(run)


def wrapped(command):
    return shlex.join(["sh", "-c", f"exec {command} --slot-save-path ${{SLOT_DIR}}"])


REAL = llama_command("tiny-a", "-np 2 -c 8192")


@pytest.mark.parametrize("command", [REAL, fake("--slots 2")["cmd"]], ids=["real", "fake"])
def test_a_server_with_slots_says_how_many_and_how_to_pin_one(command, tmp_path):
    async def check(server):
        assert (server.capabilities.slots, server.capabilities.context) == (2, 4096)
        assert (await server.slots.look())[0] == set()
        assert server.request_fields(1, (), use_cache=True) == {"id_slot": 1}

    with_server(command, tmp_path, check)


@pytest.mark.parametrize("command", [REAL, wrapped(REAL)], ids=["direct", "wrapped"])
def test_a_cache_moves_from_one_slot_to_another(command, tmp_path):
    async def check(server):
        assert server.capabilities.no_snapshots_reason is None
        tokens, lasting = await server.slots.lasting_tokens({"messages": [user("Hello")]})
        assert 5 < lasting <= len(tokens)
        await server.slots.rewind(0, tokens, ())
        saved = await server.slots.save(0, "a.kv")
        assert saved == (len(tokens), (tmp_path / "a.kv").stat().st_size)
        await server.slots.restore(1, "a.kv")
        assert [await server.slots.erase(1), await server.slots.erase(1)] == [len(tokens), 0]
        with pytest.raises(EngineError) as refused:
            await server.slots.restore(1, "missing.kv")
        assert refused.value.status == 400

    with_server(command, tmp_path, check)


def test_any_other_server_is_only_relayed_to(tmp_path):
    async def check(server):
        assert (server.capabilities, server.slots) == (None, None)
        assert server.request_fields(None, (), use_cache=False) == {}

    with_server(fake()["cmd"], tmp_path, check)


EXTENDED = {"PYTHONPATH": str(ROOT / "tests/support/extended")}


def test_a_new_engine_is_a_class_and_an_entry_in_its_list(serve):
    swapper = serve({"a": fake("--toy"), "b": fake()}, env=EXTENDED)
    assert swapper.chat("a").json["seen"]["body"]["toy"] == "planned"
    assert swapper.model("a")["snapshots"]["reason"] == "toys forget"
    assert "toy" not in swapper.chat("b").json["seen"]["body"]


def test_a_new_engine_that_offers_slots_gets_snapshots(serve):
    flags = "-np 1 --alias saving-toy --slot-save-path ${SLOT_DIR}"
    swapper = serve({"a": llama(flags=flags), "b": fake()}, env=EXTENDED)
    first, _, again = (swapper.chat(name, prose(1, 300)) for name in "aba")
    assert (again.text, again.cache, again.evaluated) == (first.text, "restored", 1)


def test_a_new_dialect_is_a_class_and_an_entry_in_its_list(serve):
    swapper = serve({"a": llama("tiny-a"), "b": fake()}, env=EXTENDED)
    asked, expected = {"model": "a", "text": prose(1, 300)}, swapper.chat("a", prose(1, 300)).text
    swapper.chat("b")
    whole = swapper.http.post("/say", json=asked)
    assert (whole.text, whole.headers["x-swapper-cache"]) == (expected, "restored")
    lines = swapper.http.post("/say", json=asked | {"stream": True}).iter_lines()
    assert "".join(map(json.loads, lines)) == expected
    assert swapper.http.post("/say", json=asked | {"model": "b"}).text == "x" * 8
    assert swapper.http.post("/say", json={"model": "c"}).json() == {"oops": "model_not_found"}


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["here", "on another node"])
def test_a_dialects_stream_need_not_be_server_sent_events(cluster, gate, is_elsewhere):
    models = [{"a": fake(f"--load-gate {gate}")}, {}]
    node = cluster.start(*models, env=EXTENDED, keepAliveAfter="10ms")[is_elsewhere]
    asked = {"model": "a", "text": "Hi", "stream": True}
    with node.http.stream("POST", "/say", json=asked) as reply:  # begun by a keep-alive
        gate.touch()
        assert "".join(map(json.loads, reply.iter_lines())) == "x" * 8
    assert reply.headers["content-type"] == "application/x-ndjson"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("smollm2-135m", "-c 8192"),
        ("smollm2-135m", "-c 4096 -ctk q8_0"),
        ("tiny-hybrid", "-c 65536"),
        ("tiny-windowed", "-c 65536"),
    ],
)
def test_the_header_estimate_agrees_with_llama_cpps_own(name, flags):
    command = f"llama-server -m {MODELS / name}.gguf {flags} --port 1 --jinja"
    given = Flags.of(Model(cmd=split_command(command)))
    files = read_files(given)
    ours, theirs = from_headers(files, given, []), fit_params.ask(files, given, [])
    for part in ("weights", "cache"):
        assert (
            abs(getattr(ours.parts["host"], part) - getattr(theirs.parts["host"], part)) < 1.1 * MIB
        )


@pytest.mark.skipif(IS_OLD, reason="that build refuses the number without an assertion")
def test_a_failed_assertion_is_named_and_not_the_stack_that_follows_it(serve):
    swapper = serve({"a": llama(flags="--override-kv llama.block_count=int:9999")})
    message = swapper.post("a").json()["error"]["message"]
    assert re.search(r"GGML_ASSERT\(.*\) failed", message)
    assert "ggml_abort" not in message


def test_a_port_is_closed_though_the_command_drops_the_keys_variable(serve):
    server = llama_command("tiny-a").replace("llama-server", shutil.which("llama-server"), 1)
    models = {
        "cleared": {"cmd": f"env -i {server}", "env": ["LLAMA_API_KEY=dropped"]},
        "unset": {"cmd": f"nice env -u LLAMA_API_KEY {server}"},
        "in a shell": {"cmd": f"sh -c 'env -i {server} | cat'"},
    }
    swapper = serve(models)
    for name in [*models, "cleared", "in a shell"]:  # the last is planned from what was seen
        assert swapper.chat(name).text
        (running,) = swapper.http.get("/running").json()["running"]
        url = running["proxy"].replace("localhost", "127.0.0.1")
        assert httpx.get(f"{url}/props").status_code == 401, name
        assert swapper.model(name)["open_port"] is False
        for process in psutil.Process(swapper.process.pid).children(recursive=True):
            assert not re.search(r"[0-9a-f]{48}", " ".join(process.cmdline()))


def test_a_ram_cache_that_keys_would_share_is_off_though_the_command_clears_its_variables():
    engine = engine_for(Model(cmd=("env", "-i", "llama-server")))
    assert "--cache-ram 0" in " ".join(engine.plan(Setup(1, is_shared=True)).launch.command.argv)
