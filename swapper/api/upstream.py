"""Passing one request to a server, and its reply back as the bytes come."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import httpx

from swapper.api import anthropic, sse
from swapper.api.body import Body
from swapper.api.dialects import Dialect, dialect_of, error_event
from swapper.api.downstream import Downstream, Headers
from swapper.api.replies import OVERFLOW, ReplyReader
from swapper.backends import transport
from swapper.runtime.calls import Call, Outcome

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer upgrade "
    b"transfer-encoding content-length".split()
)
_NOT_SENT_UP = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
_NOT_SENT_DOWN = _HOP_BY_HOP | {b"server", b"date"}
_LONGEST_READ_REPLY = 8 << 20


@dataclass
class Outbound:
    """A client's request, as it will be sent on."""

    method: str
    path: str
    query: bytes
    headers: list[tuple[bytes, bytes]]
    body: Body
    chat: Body | None = None  # a Messages request, as a chat request
    reply_headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.path)


@dataclass(frozen=True)
class Target:
    url: str
    auth: dict[str, str]  # replaces the client's credentials, if not empty
    fields: dict[str, object]  # to set in the body
    is_llama: bool = False

    @property
    def pinned(self) -> bool:
        return "id_slot" in self.fields


class Overflowed(Exception):
    """The shared KV pool overflowed before any of the reply was sent."""


class Cut(Exception):
    """The connection failed, or the reply stopped short."""

    def __init__(self, cause: str, *, reached: bool = True) -> None:
        super().__init__(cause)
        self.reached = reached  # whether the server may have seen the request


class Passage:
    def __init__(
        self,
        outbound: Outbound,
        target: Target,
        call: Call,
        outcome: Outcome,
        downstream: Downstream,
        own_headers: Callable[[], Headers],
    ) -> None:
        self._outbound, self._target, self._call = outbound, target, call
        self._outcome, self._down, self._own_headers = outcome, downstream, own_headers
        self._chat = outbound.chat if target.pinned else None
        self._reader = ReplyReader("chat" if self._chat else outbound.dialect)
        self._translator = anthropic.StreamTranslator()
        self._whole: tuple[int, list[tuple[bytes, bytes]]] | None = None  # status and headers
        self._last = b""
        self.began = False  # whether any of the server's reply has gone to the client

    async def run(self) -> None:
        """Raises Cut or Overflowed. Leaves the last bytes to `finish`, after the slot is free."""
        self._outcome.end = "abandoned"
        response = None
        try:
            response = await transport.send(self._request())
            await self._relay(response)
            self._outcome.usage = self._call.usage = self._reader.usage
        except httpx.HTTPError as error:
            self._outcome.end = "broken"
            reached = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise Cut(str(error) or type(error).__name__, reached=reached) from None
        finally:
            self._outcome.reply = self._reader.text()
            if response is not None:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def finish(self) -> None:
        if self._whole is not None:
            status, headers = self._whole
            length = (b"content-length", str(len(self._last)).encode())
            await self._down.start(status, [*headers, length, *self._own_headers()])
        await self._down.end(self._last)

    def _request(self) -> httpx.Request:
        outbound, target = self._outbound, self._target
        dropped = _NOT_SENT_UP | ({b"authorization", b"x-api-key"} if target.auth else set())
        headers = [(name, value) for name, value in outbound.headers if name not in dropped]
        headers += [(name.encode(), value.encode()) for name, value in target.auth.items()]
        headers = [(name, value) for name, value in headers if name != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        path = "/v1/chat/completions" if self._chat else outbound.path
        query = f"?{outbound.query.decode('latin-1')}" if outbound.query else ""
        content = (self._chat or outbound.body).encode(target.fields)
        return httpx.Request(
            outbound.method, target.url + path + query, headers=headers, content=content
        )

    async def _relay(self, response: httpx.Response) -> None:
        headers = [
            (name, value)
            for name, value in ((name.lower(), value) for name, value in response.headers.raw)
            if name not in _NOT_SENT_DOWN and not name.startswith(b"access-control-")
        ]
        length = response.headers.get("content-length")
        status = response.status_code
        if response.headers.get("content-type", "").startswith("text/event-stream"):
            await self._relay_events(response, [*headers, (b"x-accel-buffering", b"no")])
        elif self._chat or (length and self._target.is_llama and int(length) < _LONGEST_READ_REPLY):
            await self._read_whole(response, headers)  # llama-server writes it in one piece anyway
        else:
            if length:
                headers.append((b"content-length", length.encode()))
            await self._begin(status, headers, is_stream=False)
            async for chunk in response.aiter_raw():
                await self._down.write(chunk)
        failed = status >= 500 or self._reader.error is not None
        self._outcome.end = "refused" if 400 <= status < 500 else "broken" if failed else "answered"

    async def _begin(self, status: int, headers: Headers, *, is_stream: bool) -> None:
        self.began, self._call.first_byte_at = True, time.monotonic()
        await self._down.start(status, [*headers, *self._own_headers()], is_stream=is_stream)

    async def _read_whole(
        self, response: httpx.Response, headers: list[tuple[bytes, bytes]]
    ) -> None:
        data = b"".join([chunk async for chunk in response.aiter_raw()])
        self._call.first_byte_at = time.monotonic()
        piece = self._reader.read(data) if self._outbound.dialect != "other" else None
        self._check_overflow()
        if self._chat and piece and piece.choices:
            data = anthropic.as_message(piece)
        self._whole, self._last = (response.status_code, headers), data

    async def _relay_events(self, response: httpx.Response, headers: Headers) -> None:
        splitter = sse.Splitter()
        async for chunk in response.aiter_raw():
            if events := self._read_events(splitter.feed(chunk)):
                if not self.began:
                    self._check_overflow()
                    await self._begin(response.status_code, headers, is_stream=True)
                await self._down.write(events)
        self._last = self._read_events(splitter.rest())
        reader = self._reader
        if not (reader.complete or reader.error or self._outbound.dialect == "other"):
            self._outcome.end = "broken"
            raise Cut("its stream ended without its last event")
        if not self.began:
            await self._begin(response.status_code, headers, is_stream=True)

    def _read_events(self, events: bytes) -> bytes:
        """What the client gets for these events."""
        pieces = [self._reader.read(data) for data in sse.payloads(events)]
        if self._chat:
            events = b"".join(self._translator.translate(piece) for piece in pieces if piece)
        error = self._reader.error
        if error is not None and self._call.error is None:
            self._call.error = "model_failed"
            if self._outbound.dialect == "messages":  # the server's own is one that SDKs skip
                return events + error_event(self._outbound.path, 502, "model_failed", error)
        return events

    def _check_overflow(self) -> None:
        if OVERFLOW in (self._reader.error or "") and not self._call.alone:
            self._outcome.end, self._call.error = "broken", None
            raise Overflowed
