"""Running the app: listening, signals, and the order of a shutdown."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
import uvicorn

from swapper import __version__
from swapper.api.app import create_app
from swapper.api.context import Context
from swapper.api.guards.header_limit import limited_protocol
from swapper.config.problems import ConfigError
from swapper.errors import printable
from swapper.runtime import Runtime
from swapper.system import systemd
from swapper.telemetry.jobs import Jobs


class _Server(uvicorn.Server):
    """uvicorn would close the port at once and then die of the signal. swapper drains first."""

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
    """Leaving a response unfinished is how swapper shows a client that its reply broke."""
    return "ASGI callable returned without" not in record.getMessage()


@dataclass(frozen=True)
class Listening:
    main: socket.socket
    url: str
    certificate: Path | None = None
    key: Path | None = None
    for_ollama: socket.socket | None = None


def _server(context: Context, listening: Listening) -> _Server:
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    config = uvicorn.Config(
        create_app(
            context, listening.for_ollama.getsockname()[1] if listening.for_ollama else None
        ),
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
    """It runs on the event loop, so a loop that hangs is what the watchdog sees."""
    interval = systemd.watchdog_interval()
    while "NOTIFY_SOCKET" in os.environ:
        await anyio.sleep(min(interval or 2, 2))
        status = [] if runtime.view.is_closing else [_status_line(runtime, listening)]
        systemd.notify(*(["WATCHDOG=1"] if interval else []), *status)


async def serve(
    context: Context, listening: Listening, watch_from: object | None, early_signals: list[int]
) -> None:
    """`watch_from` is the state of the config's files when they were read, if they are watched."""
    runtime, server = context.runtime, _server(context, listening)
    handing_over = anyio.CancelScope()

    async def shut_down() -> None:
        systemd.notify("STOPPING=1", "STATUS=Finishing replies and saving caches")
        if running := sum(call.is_running for call in runtime.view.calls):
            when = f"once replies have finished ({running} running)"
            runtime.events.tell(f"Shutting down {when}. Signal again to cut them short.")
        try:
            if context.node:
                context.node.membership.report_soon()
            await runtime.commands.shut_down()
            if context.node:
                with handing_over:
                    await context.node.leave()
        finally:
            server.should_exit = True

    async def reload() -> None:
        if runtime.view.is_closing:  # systemd must not hear READY after STOPPING
            return
        with systemd.reloading(), contextlib.suppress(ConfigError):  # it has been logged
            await context.reloader.reload()

    async def handle_signals(signals: AsyncIterator[signal.Signals]) -> None:
        is_leaving = False
        async for number in signals:
            if number == signal.SIGHUP:
                jobs.start("reloading the config", reload)
            elif is_leaving:
                runtime.commands.hurry()
                handing_over.cancel()
            else:
                is_leaving = True
                jobs.start("shutting down", shut_down)

    async def watch() -> None:
        nonlocal watch_from
        while True:
            watch_from = await context.reloader.wait_for_change(watch_from)
            jobs.start("reloading the config", reload)

    async def begin() -> None:
        await server.listening.wait()
        if context.node:  # so that the first requests know of the other nodes
            jobs.keep_running("the cluster's membership", context.node.membership.run)
            await context.node.membership.has_tried.wait()
        if listening.for_ollama:
            host, port = listening.for_ollama.getsockname()[:2]
            runtime.events.tell(f"Ollama's API is on port {port} of {host}.")
        where = f"{listening.url} (dashboard: /ui)"
        runtime.events.tell(f"swapper {__version__} is listening on {where}")
        systemd.notify("READY=1", _status_line(runtime, listening))
        jobs.keep_running("informing systemd", _keep_systemd_informed, runtime, listening)
        if early_signals:  # the config may have changed since it was read
            with runtime.events.containing_faults("reloading the config"):
                await reload()
        await context.reloader.preload()

    on_hangup = signal.getsignal(signal.SIGHUP)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with anyio.create_task_group() as tasks:
            jobs = Jobs(tasks, runtime.events)
            jobs.keep_running("handling a signal", handle_signals, signals)
            jobs.start("starting up", begin)
            if watch_from is not None:
                jobs.keep_running("watching the config", watch)
            await server.serve([*filter(None, [listening.main, listening.for_ollama])])
            tasks.cancel_scope.cancel()
    signal.signal(signal.SIGHUP, on_hangup)  # snapshots are still being written
