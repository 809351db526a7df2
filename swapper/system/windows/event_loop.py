"""asyncio's own loop, with Ctrl-C, Ctrl-Break and the closing of the console to stop."""

import asyncio
import contextlib
import math
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import anyio
import win32api
import win32con

from swapper.system.windows import sockets

assert sys.platform == "win32"

T = TypeVar("T")

# Windows ends a process 5 s after its console is closed. Replies get this much of it, and a hurried
# save then gets two more seconds.
LAST_DRAIN = 2.0
# Windows' codes for a connection that was reset, was aborted, or is no longer there.
_CONNECTION_LOST = (59, 64, 1236, 10053, 10054, 10057)


def _is_lost_connection(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.winerror in _CONNECTION_LOST


class _Proactor(asyncio.IocpProactor):
    def connect(self, conn: socket.socket, address: Any) -> asyncio.Future[Any]:
        if address[0] in ("127.0.0.1", "::1"):
            sockets.fail_at_once(conn)
        return super().connect(conn, address)

    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        """asyncio would close the port for good when a client leaves before it is accepted."""
        return asyncio.ensure_future(self._accept_one_that_stays(listener))

    async def _accept_one_that_stays(self, listener: socket.socket) -> Any:
        while True:
            try:
                return await super().accept(listener)
            except OSError as error:
                if listener.fileno() < 0:  # it has been closed
                    raise
                if not _is_lost_connection(error):  # such as a lack of memory, which may pass
                    await asyncio.sleep(0.05)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log a traceback for many a connection that its other end has reset."""
    if not _is_lost_connection(context.get("exception")):
        loop.default_exception_handler(context)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.ProactorEventLoop(_Proactor())
    loop.set_exception_handler(_report)
    return loop


def run(main: Callable[..., Awaitable[T]], *args: object) -> T:
    return anyio.run(main, *args, backend_options={"loop_factory": _new_loop})


@contextlib.contextmanager
def receiving_signals() -> Iterator[AsyncIterator[int]]:
    """Closing the console counts as two signals: one to drain, and soon one to hurry."""
    loop = asyncio.get_running_loop()
    sender, signals = anyio.create_memory_object_stream[int](math.inf)

    def deliver(number: int) -> None:
        with contextlib.suppress(anyio.ClosedResourceError):
            sender.send_nowait(number)

    def on_signal(number: int, frame: object = None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, number)

    def on_console_event(event: int) -> bool:
        """Windows calls this in a new thread, and ends a closing process as soon as it returns."""
        if event not in (win32con.CTRL_C_EVENT, win32con.CTRL_BREAK_EVENT):
            on_signal(signal.SIGTERM)
            time.sleep(LAST_DRAIN)
            on_signal(signal.SIGTERM)
            threading.Event().wait()
        return False

    # It stays, as snapshots are still being written after this block.
    win32api.SetConsoleCtrlHandler(on_console_event, True)
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK)
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        with sender, signals:
            yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def asks_to_reload(number: int) -> bool:
    """No signal does. There are `swapper config reload` and --watch-config."""
    return False
