"""The whole of swapper, from its app to its snapshot store, in the test's own process."""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import yaml

from swapper.api.app import create_app
from swapper.api.context import Context
from swapper.config.units import GIB
from swapper.runtime import Runtime
from swapper.service.guarded_source import GuardedSource
from swapper.service.log import Log
from swapper.system.devices import HOST, Device
from swapper.telemetry.events import Events
from tests.support.servers import stream_events, streamed_text

ADDRESS = "127.0.0.1:8080"
RAM = Device(HOST, total=64 * GIB, used=GIB)


@dataclass
class Reply:
    status: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    has_ended: bool = False

    def json(self):
        return json.loads(self.body)

    def events(self):
        """A reply that is no stream counts as one event."""
        if self.headers["content-type"].startswith("text/event-stream"):
            return stream_events(self.body.decode().splitlines())
        return [self.json()]

    def error_code(self):
        last = self.events()[-1]
        return last["error"]["code"] if "error" in last else None

    def text(self):
        events = self.events()
        if events[-1] == "[DONE]":
            return streamed_text(events)
        return events[0]["choices"][0]["message"]["content"]

    def timings(self):
        return next(event["timings"] for event in reversed(self.events()) if "timings" in event)


class InProcess:
    """It is put together as `swapper serve` does, but called with no socket in between."""

    def __init__(self, context):
        self.runtime = context.runtime
        self.reloader = context.reloader
        self._app = create_app(context)

    async def call(self, method, path, body=None, *, key=None, leaves_after=None):
        """`leaves_after` is the seconds after which the client hangs up."""
        reply = Reply()
        content = b"" if body is None else json.dumps(body).encode()
        headers = {"host": ADDRESS, "content-type": "application/json"}
        headers["content-length"] = str(len(content))
        if key:
            headers["authorization"] = f"Bearer {key}"
        unsent = [{"type": "http.request", "body": content}]
        closed = asyncio.Event()

        async def receive():
            if unsent:
                return unsent.pop()
            await closed.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if closed.is_set():
                return
            if message["type"] == "http.response.start":
                reply.status = message["status"]
                reply.headers = {name.decode(): text.decode() for name, text in message["headers"]}
                return
            reply.body += message.get("body", b"")
            if not message.get("more_body"):
                reply.has_ended = True
                closed.set()

        if leaves_after is not None:
            asyncio.get_running_loop().call_later(leaves_after, closed.set)
        await self._app(_scope(method, path, headers), receive, send)
        return reply


def _scope(method, path, headers):
    path, _, query = path.partition("?")
    return {
        "type": "http",
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": query.encode(),
        "headers": [(name.encode(), text.encode()) for name, text in headers.items()],
        "client": ("127.0.0.1", 50000),
        "server": ("127.0.0.1", 8080),
    }


@contextlib.contextmanager
def isolated(folder):
    """Keep the state in this folder, and let no run depend on what RAM or GPUs are free."""
    with (
        mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder / "state")),
        mock.patch("swapper.system.host.read", lambda: RAM),
        mock.patch("swapper.memory.meter.read_gpus", lambda *_: []),
        mock.patch("swapper.system.drm.read", list),
        mock.patch("swapper.system.macos.is_here", lambda: False),
    ):
        yield


def write_config(file, config):
    file.write_text(yaml.safe_dump(config, sort_keys=False))


@contextlib.asynccontextmanager
async def serving(file, machine, log_lines):
    """Leaving it shuts swapper down, as SIGTERM does."""
    source = GuardedSource(file)
    config, _ = source.read()
    events = Events(machine.clock)
    log = Log(events, config, SimpleNamespace(write=log_lines.append))
    async with Runtime.running(
        config, machine, events, name=source.name, address=ADDRESS
    ) as runtime:
        yield InProcess(Context.around(runtime, source, log))
        await runtime.commands.shut_down()
