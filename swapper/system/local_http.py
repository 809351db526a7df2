"""asyncio's own streams under httpx, for servers on this machine.

httpx's way races several addresses for each connection, and has the kernel start and stop watching
the socket for each read. That is a quarter of what relaying a token costs.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

import anyio
import httpcore

HOSTS = ("127.0.0.1", "::1")

T = TypeVar("T")


async def _within(
    timeout: float | None, work: Awaitable[T], late: type[Exception], failed: type[Exception]
) -> T:
    try:
        if timeout is None:
            return await work
        with anyio.fail_after(timeout):
            return await work
    except OSError as error:
        raise (late if isinstance(error, TimeoutError) else failed)(error) from None


class _Reader(asyncio.StreamReader):
    """Gives what came before a reset, and only then the error: it may be a whole reply."""

    error: BaseException | None = None

    def set_exception(self, exc: BaseException) -> None:
        self.error = exc
        self.feed_eof()


class _Stream(httpcore.AsyncNetworkStream):
    def __init__(self, reader: _Reader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        reading = self._reader.read(max_bytes)
        data = await _within(timeout, reading, httpcore.ReadTimeout, httpcore.ReadError)
        if not data and self._reader.error:
            raise httpcore.ReadError(self._reader.error)
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._writer.is_closing():
            raise httpcore.WriteError("the connection is closed")
        self._writer.write(buffer)
        await _within(timeout, self._writer.drain(), httpcore.WriteTimeout, httpcore.WriteError)

    async def aclose(self) -> None:
        self._writer.transport.abort()


class Loopback(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore.AsyncNetworkStream:
        loop = asyncio.get_running_loop()
        reader = _Reader()
        protocol = asyncio.StreamReaderProtocol(reader)
        opening = loop.create_connection(lambda: protocol, host, port)
        opened = await _within(timeout, opening, httpcore.ConnectTimeout, httpcore.ConnectError)
        return _Stream(reader, asyncio.StreamWriter(opened[0], protocol, reader, loop))
