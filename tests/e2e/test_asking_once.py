"""A real server isn't asked what the same program and files have answered, and else it is."""

import contextlib
import os
import shutil
import socket
import threading
from dataclasses import replace
from pathlib import Path

import anyio
import httpx
import pytest

from swapper.config.command import split_command
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.launch import ReadyProcess, Setup
from swapper.engines.readiness import Readiness
from swapper.system.machine import ThisMachine
from tests.support.builds import script
from tests.support.servers import assistant, free_port, llama_command, model_file, system, user

CHAT = "/v1/chat/completions"
# Its order of messages has swapper try the chat template out.
UNUSUAL = [user("One."), assistant("Two."), system("Three."), user("Four.")]


class Tap:
    """It stands between swapper and a server's port, and notes the path of each request."""

    def __init__(self):
        self.port = free_port()
        self.paths = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with (
            client,
            contextlib.suppress(OSError, IndexError),
            socket.create_connection(("127.0.0.1", self.port)) as server,
        ):
            request = client.recv(65536)
            self.paths.append(request.split()[1].decode())
            server.sendall(request)
            threading.Thread(target=self._pass_on, args=[client, server], daemon=True).start()
            self._pass_on(server, client)

    @staticmethod
    def _pass_on(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def questions_at_next_start(self, swapper):
        """What the next server gets before a chat, but for health checks and the chat's cache."""
        swapper.unload()
        self.paths.clear()
        swapper.chat("a", UNUSUAL, max_tokens=1)
        before = self.paths[: self.paths.index(CHAT)]
        return [path for path in before if path != "/health" and "restore" not in path]


@pytest.fixture
def tap():
    tap = Tap()
    yield tap
    tap.listener.shutdown(socket.SHUT_RDWR)
    tap.listener.close()


def is_asked_afresh(paths):
    """Its port is tested with and without the key, and so are its slots and its template."""
    return paths.count("/props") > 1 and {"/slots/0?action=erase", "/apply-template"} <= {*paths}


def test_a_plain_server_is_asked_again_only_after_a_change(serve, tap, tmp_path):
    installed = Path(shutil.which("llama-server")).resolve()
    original = next(installed.parents[1].glob("*/libggml-base.so.?"))
    libraries = tmp_path / "lib"
    libraries.mkdir()
    (tmp_path / "bin").mkdir()
    program = shutil.copy(installed, tmp_path / "bin")
    library = shutil.copy(original, libraries)
    weights = shutil.copy(model_file("tiny-a"), tmp_path / "weights.gguf")
    template = tmp_path / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    command = (
        f"{program} --port {tap.port} -t 1 -c 512 -m {weights} --chat-template-file {template}"
    )
    model = {
        "cmd": command,
        "proxy": tap.url,
        "env": [f"LD_LIBRARY_PATH={libraries}:{original.parent}"],
    }
    swapper = serve({"a": model})

    assert is_asked_afresh(tap.questions_at_next_start(swapper))
    assert tap.questions_at_next_start(swapper) == ["/props"]
    assert httpx.get(f"{tap.url}/props", trust_env=False).status_code == 401
    assert tap.questions_at_next_start(swapper) == ["/props"]
    assert swapper.last_request()["cache"] == "restored"

    for changed in (program, library, weights, template):
        swapper.unload()
        os.utime(changed)
        assert is_asked_afresh(tap.questions_at_next_start(swapper)), changed
    assert tap.questions_at_next_start(swapper) == ["/props"]

    model["env"].append("LLAMA_ARG_N_PARALLEL=2")
    swapper.write_config({"models": {"a": model}})
    swapper.http.post("/api/reload").raise_for_status()
    assert is_asked_afresh(tap.questions_at_next_start(swapper))
    assert len(swapper.model("a")["slots"]) == 2
    assert tap.questions_at_next_start(swapper) == ["/props"]

    model["cmd"] += " -ub 64"
    swapper.write_config({"models": {"a": model}})
    swapper.http.post("/api/reload").raise_for_status()
    assert is_asked_afresh(tap.questions_at_next_start(swapper))


def test_a_scripts_server_is_asked_again_only_after_a_change(serve, tap, tmp_path):
    settings = tmp_path / "settings"  # which no command names
    settings.write_text("")
    server = llama_command("tiny-a", '--slot-save-path "$1" $MORE').replace(
        "${PORT}", str(tap.port)
    )
    text = f". {settings}\nexec {server}"
    start = script(tmp_path / "start", text)
    swapper = serve({"a": {"cmd": f"{start} ${{SLOT_DIR}}", "proxy": tap.url}})

    def after(new_settings):
        settings.write_text(new_settings)
        return tap.questions_at_next_start(swapper)

    assert "/completion" in after("")
    after("")  # what the first start has shown may change how swapper starts the server
    assert after("") == ["/props"]
    assert swapper.last_request()["cache"] == "restored"

    script(start, f"# A comment.\n{text}")
    assert is_asked_afresh(after(""))
    assert is_asked_afresh(after("export LLAMA_ARG_UBATCH=64"))
    assert after("export LLAMA_ARG_UBATCH=64") == ["/props"]

    assert is_asked_afresh(after(""))
    assert "answers anyone" not in swapper.log
    assert is_asked_afresh(after("unset LLAMA_API_KEY"))
    swapper.wait_for_log("answers anyone on its own port")

    after(f"MORE='--slot-save-path {tmp_path}'")
    assert "not in swapper's folder" in swapper.model("a")["snapshots"]["reason"]


async def health_checks_after_announcement(engine, setup):
    """Start a server, and wait for it only once it has said where it listens."""
    start = engine.plan(setup)
    checks = []
    with ThisMachine.guarded() as machine:
        reply_to = machine.reply_to
        machine.reply_to = lambda url, *rest: checks.append(url) or reply_to(url, *rest)
        async with contextlib.AsyncExitStack() as stack:
            child = await machine.spawn(start.launch.command)
            stack.push_async_callback(child.close)
            async for lines in child.output():
                if start.hear(lines) and "listening on" in lines:
                    break
            url = await Readiness(machine, start).wait(start.launch)
            count = len(checks)
            started = ReadyProcess(setup, start.launch, child.pid, url, 30, machine, anyio.Event())
            return count, (await start.connect(started)).capabilities


@pytest.mark.parametrize(("path", "later_checks"), [("/health", 0), ("/v1/health", 1)])
def test_a_known_servers_word_stands_for_the_usual_health_check(path, later_checks):
    engine = engine_for(Model(cmd=split_command(llama_command("tiny-a")), check_endpoint=path))
    setup = Setup(free_port())
    checks, first = anyio.run(health_checks_after_announcement, engine, setup)
    assert checks == 1
    setup = replace(setup, earlier=first)
    checks, second = anyio.run(health_checks_after_announcement, engine, setup)
    assert (checks, second.slots) == (later_checks, first.slots)
