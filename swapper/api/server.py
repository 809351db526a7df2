"""Running the app: listening, signals, and the order of a shutdown."""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
import uvicorn
from anyio.abc import SocketStream

from swapper import __version__
from swapper.api.app import create_app
from swapper.api.context import Context
from swapper.api.guards.header_limit import limited_protocol
from swapper.config.problems import ConfigError
from swapper.errors import printable
from swapper.runtime import Runtime
from swapper.system import event_loop, reload_socket, systemd
from swapper.telemetry.jobs import Jobs


class _Server(uvicorn.Server):
    """uvicorn without its signal handlers, which would close the port before replies finish."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening = anyio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listening.set()


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to log uvicorn's record, which has nothing but its words to go by.

    Leaving a response unfinished is how swapper shows a client that its reply broke.
    """
    return "ASGI callable returned without" not in record.getMessage()


@dataclass(frozen=True)
class Listening:
    """The open sockets on which the app is served."""

    main: socket.socket
    url: str
    certificate: Path | None = None
    key: Path | None = None
    for_ollama: socket.socket | None = None
    ready_pipe: int | None = None  # it gets the URL as a line, once requests are answered


def _server(context: Context, listening: Listening) -> _Server:
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    ollama_port = listening.for_ollama.getsockname()[1] if listening.for_ollama else None
    config = uvicorn.Config(
        create_app(context, ollama_port),
        http=limited_protocol(context.runtime),
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so they close it first
        timeout_graceful_shutdown=2,
        backlog=4096,
        ws="websockets-sansio",
        ssl_certfile=listening.certificate,
        ssl_keyfile=listening.key,
    )
    return _Server(config)


def _status_line(runtime: Runtime, listening: Listening) -> str:
    loaded = printable(", ".join(model.id for model, *_ in runtime.view.processes())) or "none"
    return f"STATUS={listening.url}; loaded: {loaded}; open requests: {len(runtime.view.calls)}"


async def _keep_systemd_informed(runtime: Runtime, listening: Listening) -> None:
    """Send systemd the status and its watchdog's pings, which stop if the event loop hangs."""
    interval = systemd.watchdog_interval()
    while "NOTIFY_SOCKET" in os.environ:
        await anyio.sleep(min(interval or 2, 2))
        news = []
        if interval:
            news.append("WATCHDOG=1")
        if not runtime.view.is_closing:
            news.append(_status_line(runtime, listening))
        systemd.notify(*news)


class _Lifetime:
    """What goes on beside the answering of requests: the start, reloads and the shutdown."""

    def __init__(
        self,
        context: Context,
        listening: Listening,
        server: _Server,
        jobs: Jobs,
        watch_from: object | None,
    ) -> None:
        self._runtime = context.runtime
        self._reloader = context.reloader
        self._node = context.node
        self._listening = listening
        self._server = server
        self._jobs = jobs
        self._handing_over = anyio.CancelScope()
        self._watched = watch_from  # the state of the config's files when they last changed

    async def begin(self, early_signals: list[int]) -> None:
        await self._server.listening.wait()
        if self._node:  # so that the first requests know of the other nodes
            self._jobs.keep_running("the cluster's membership", self._node.membership.run)
            await self._node.membership.has_tried.wait()
        with self._runtime.events.containing_faults("listening for systemd's reloads"):
            await self._offer_reloads()
        self._announce()
        if early_signals:  # the config may have changed since it was read
            with self._runtime.events.containing_faults("reloading the config"):
                await self._reload()
        await self._reloader.preload()

    def _announce(self) -> None:
        runtime = self._runtime
        listening = self._listening
        if listening.for_ollama:
            host, port = listening.for_ollama.getsockname()[:2]
            runtime.events.tell(f"Ollama's API is on port {port} of {host}.")
        where = f"{listening.url} (dashboard: /ui)"
        runtime.events.tell(f"swapper {__version__} is listening on {where}")
        if listening.ready_pipe is not None:
            # Its reader may have gone.
            with contextlib.suppress(OSError), os.fdopen(listening.ready_pipe, "w") as pipe:
                print(listening.url, file=pipe)
        systemd.notify("READY=1", _status_line(runtime, listening))
        self._jobs.keep_running("informing systemd", _keep_systemd_informed, runtime, listening)

    async def handle_signals(self, signals: AsyncIterator[int]) -> None:
        """SIGHUP reloads. Any other signal begins the shutdown, and a second one hurries it."""
        is_leaving = False
        async for number in signals:
            if event_loop.asks_to_reload(number):
                self._jobs.start("reloading the config", self._reload)
            elif is_leaving:
                self._runtime.commands.hurry()
                self._handing_over.cancel()
            else:
                is_leaving = True
                self._jobs.start("shutting down", self._shut_down)

    async def watch_config(self) -> None:
        while True:
            self._watched = await self._reloader.wait_for_change(self._watched)
            self._jobs.start("reloading the config", self._reload)

    async def _reload(self) -> None:
        if self._runtime.view.is_closing:  # systemd must not hear READY after STOPPING
            return
        with systemd.reloading(), contextlib.suppress(ConfigError):  # it has been logged
            await self._reloader.reload()

    async def _offer_reloads(self) -> None:
        path = reload_socket.path()
        if path and "NOTIFY_SOCKET" in os.environ:  # which only the unit's main process has
            listener = await anyio.create_unix_listener(path, mode=0o600)
            self._jobs.keep_running("reloading for systemd", listener.serve, self._reload_for)

    async def _reload_for(self, asker: SocketStream) -> None:
        async with asker:
            outcome = reload_socket.DONE
            if self._runtime.view.is_closing:
                outcome = "swapper is shutting down."
            else:
                try:
                    await self._reloader.reload()
                except ConfigError:  # its details have been logged, with no secret in them
                    outcome = "The config has an error, so the old one stays in force."
            with contextlib.suppress(anyio.BrokenResourceError):
                await asker.send(outcome.encode())

    async def _shut_down(self) -> None:
        runtime = self._runtime
        systemd.notify("STOPPING=1", "STATUS=Finishing replies and saving caches")
        running = sum(call.is_running for call in runtime.view.calls)
        if running:
            when = f"once replies have finished ({running} running)"
            hurry = "Signal again, as with Ctrl-C, to cut them short"
            runtime.events.tell(f"Shutting down {when}. {hurry}.")
        try:
            if self._node:
                self._node.membership.report_soon()
            await runtime.commands.shut_down()
            if self._node:
                with self._handing_over:
                    await self._node.leave()
        finally:
            self._server.should_exit = True


async def serve(
    context: Context, listening: Listening, watch_from: object | None, early_signals: list[int]
) -> None:
    """Answer requests until a signal ends swapper.

    `watch_from` is the state of the config's files when they were read, if they are watched.
    """
    server = _server(context, listening)
    sockets = [listening.main]
    if listening.for_ollama:
        sockets.append(listening.for_ollama)
    with event_loop.receiving_signals() as signals:
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, context.runtime.events)
            lifetime = _Lifetime(context, listening, server, jobs, watch_from)
            jobs.keep_running("handling a signal", lifetime.handle_signals, signals)
            jobs.start("starting up", lifetime.begin, early_signals)
            if watch_from is not None:
                jobs.keep_running("watching the config", lifetime.watch_config)
            await server.serve(sockets)
            tasks.cancel_scope.cancel()
