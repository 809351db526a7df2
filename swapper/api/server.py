"""Running the app: listening, signals, and the order of a shutdown."""

import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Iterator

import anyio
import uvicorn

from swapper.api import systemd
from swapper.api.app import create_app
from swapper.runtime.core import Runtime
from swapper.runtime.reloading import Reloader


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


async def serve(
    runtime: Runtime, reloader: Reloader, listener: socket.socket, greeting: str
) -> None:
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    config = uvicorn.Config(
        create_app(runtime, reloader),
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so they close it first
        timeout_graceful_shutdown=2,
        backlog=4096,
        ws="none",
    )
    server = _Server(config)

    async def shut_down() -> None:
        systemd.notify("STOPPING=1")
        if running := sum(call.phase == "running" for call in runtime.calls.values()):
            runtime.events.tell(
                f"Shutting down once replies have finished ({running} running). "
                "Signal again to cut them short."
            )
        await runtime.shut_down()
        server.should_exit = True

    async def handle_signals(signals: AsyncIterator[signal.Signals]) -> None:
        async for _ in signals:
            if runtime.scheduler.closing:
                runtime.interrupt_all()
            else:
                tasks.start_soon(shut_down)

    async def announce() -> None:
        await server.listening.wait()
        runtime.events.tell(greeting)
        systemd.notify("READY=1")

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(handle_signals, signals)
            tasks.start_soon(announce)
            await server.serve([listener])
            tasks.cancel_scope.cancel()
