"""An httpx transport for servers on this machine, over the parser that uvicorn uses too.

httpx's own races several addresses for each connection, and parses in Python. That was a third of
what swapper added to a request.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import cast

import httptools
import httpx

HOSTS = ("127.0.0.1", "::1")
MOST_BUFFERED = 1 << 17  # then the server must wait for a slow client
_LINE_BREAK = re.compile(rb"[\r\n\0]")


@contextlib.contextmanager
def _failing_as(
    late: type[httpx.TransportError], failed: type[httpx.TransportError]
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (late if isinstance(error, TimeoutError) else failed)(str(error)) from None


class _Connection(asyncio.Protocol, httpx.AsyncByteStream):
    """It carries one request, and is then the body of the reply."""

    def __init__(self, request: httpx.Request) -> None:
        self._request, self._timeouts = request, request.extensions.get("timeout", {})
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        self._transport: asyncio.Transport | None = None
        self._status, self._headers = 0, list[tuple[bytes, bytes]]()
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._is_complete = self._is_full = False
        self._error: httpx.TransportError | None = None
        self._news = asyncio.Event()

    async def exchange(self) -> httpx.Response:
        url = self._request.url
        with _failing_as(httpx.ConnectTimeout, httpx.ConnectError):
            async with asyncio.timeout(self._timeouts.get("connect")):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: self, url.host, url.port or 80)
        await self._send()
        while not self._status:
            await self._wait("read")
        return httpx.Response(self._status, headers=self._headers, stream=self)

    async def _send(self) -> None:
        """It stops short if the server hangs up, whose reason may be a whole reply."""
        request, transport = self._request, self._transport
        assert transport and isinstance(request.stream, httpx.AsyncByteStream)
        lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += map(b": ".join, request.headers.raw)
        if any(map(_LINE_BREAK.search, lines)):
            raise httpx.LocalProtocolError("a header holds a line break")
        unsent, is_chunked = (
            [b"\r\n".join([*lines, b"", b""])],
            "transfer-encoding" in request.headers,
        )
        async for part in request.stream:
            while self._is_full and not transport.is_closing():
                await self._wait("write")
            if transport.is_closing():
                return
            unsent += (b"%x\r\n" % len(part), part, b"\r\n") if is_chunked and part else (part,)
            transport.writelines(unsent)
            unsent = []
        if not transport.is_closing():
            transport.writelines([*unsent, b"0\r\n\r\n"] if is_chunked else unsent)

    async def _wait(self, doing: str) -> None:
        if self._error:
            raise self._error
        self._news.clear()
        if (timeout := self._timeouts.get(doing)) is None:
            await self._news.wait()
            return
        with _failing_as(
            httpx.ReadTimeout if doing == "read" else httpx.WriteTimeout, httpx.ReadError
        ):
            async with asyncio.timeout(timeout):
                await self._news.wait()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or not self._is_complete:
            if not self._chunks:
                await self._wait("read")
                continue
            data, was_held = b"".join(self._chunks), self._buffered > MOST_BUFFERED
            self._chunks.clear()
            self._buffered = 0
            if was_held and self._transport and not self._transport.is_closing():
                self._transport.resume_reading()
            yield data

    async def aclose(self) -> None:
        if self._transport:
            self._transport.abort()

    # From the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._error = httpx.RemoteProtocolError(f"its reply is not HTTP ({error})")
        if self._buffered > MOST_BUFFERED and self._transport:
            self._transport.pause_reading()
        self._news.set()

    def connection_lost(self, exc: Exception | None) -> None:
        framing = (b"content-length", b"transfer-encoding")
        has_length = any(name.lower() in framing for name, _ in self._headers)
        if exc:
            self._error = self._error or httpx.ReadError(str(exc))
        elif has_length or not self._status:
            self._error = self._error or httpx.RemoteProtocolError("it hung up in mid-reply")
        elif not self._error:
            self._is_complete = True
        self._news.set()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._news.set()

    # From the parser

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # else it is a trailer
            self._headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self._headers.clear()
        else:
            self._status, self._is_complete = status, self._request.method == "HEAD"

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._buffered += len(body)

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._status)


class Loopback(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        connection = _Connection(request)
        try:
            return await connection.exchange()
        except BaseException:
            await connection.aclose()
            raise
