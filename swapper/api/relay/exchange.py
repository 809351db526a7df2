"""Passing one request to a server, and its reply back as the bytes come."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import quote

import anyio
import httpx
import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request

from swapper.api.dialects import CHAT, dialect_of, sse
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.api.dialects.cache_options import read_conversation
from swapper.api.dialects.replies import ReplyReader
from swapper.api.guards.access import RawHeaders
from swapper.api.relay import resumable
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.payloads import Options, Payload
from swapper.cache.conversations import Conversation, Outcome
from swapper.cluster import node_auth
from swapper.config.sections import Peer
from swapper.config.types import Config
from swapper.runtime import Lease
from swapper.system import transport

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer upgrade "
    b"transfer-encoding content-length x-swapper-cluster".split()
)
_NOT_SENT_UP = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding", b"content-type"}
_NOT_SENT_DOWN = _HOP_BY_HOP | {b"server", b"date"}
_SAFE_IN_QUERY = "%&=+/:;,?@!$'()*[]"
_LONGEST_READ_REPLY = 8 << 20
_parsed = lru_cache(maxsize=64)(httpx.URL)


@dataclass
class Outbound:
    """A client's request, as it will be sent on."""

    method: str
    path: str
    query: bytes
    headers: RawHeaders
    body: Payload
    dialect: Dialect | None = None  # if it generates text, and then the body is JSON
    chat: Body | None = None  # the body, as that dialect translates it
    is_poll: bool = False  # it neither loads the model nor keeps it loaded
    reply_headers: RawHeaders = field(default_factory=list)

    @classmethod
    def of(cls, request: Request, path: str, body: Payload) -> "Outbound":
        scope, dialect = request.scope, dialect_of(path) if isinstance(body, Body) else None
        return cls(request.method, path, scope["query_string"], scope["headers"], body, dialect)

    @property
    def wants_stream(self) -> bool:
        stream = self.body.fields.get("stream") if isinstance(self.body, Body) else None
        return self.dialect is not None and msgspec.json.encode(stream) == b"true"

    @property
    def stream_name(self) -> str | None:
        """By which its client may ask for the reply again."""
        names = (value for name, value in self.headers if name == resumable.HEADER)
        return (next(names, b"").decode(errors="replace") or None) if self.wants_stream else None

    def read_conversation(self) -> Conversation | None:
        """It also sets `chat`."""
        if not (self.dialect and isinstance(self.body, Body)):
            return None
        self.chat, headers = self.dialect.as_chat(self.body), Headers(raw=self.headers)
        return read_conversation(headers, self.dialect.prompt_format, self.chat or self.body)


@dataclass(frozen=True)
class Target:
    url: str
    auth: dict[str, str]  # replaces the client's credentials, if not empty
    connect_timeout: float = 30
    header_timeout: float = 0
    may_keep_streams: bool = False  # else it is not told a stream's name
    lease: Lease | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    receipt: str | None = None  # what another node must answer with, to show that it is one

    @classmethod
    def of_lease(cls, lease: Lease, config: Config) -> "Target":
        timeouts, server = lease.model.timeouts, lease.server
        # Without keys of swapper's own, the server's key is what guards it.
        auth = server.auth if config.api_keys else {}
        is_unshared = not server.shares_streams and len(config.api_keys) < 2
        waits = timeouts.connect, timeouts.response_header or 0
        return cls(server.url, auth, *waits, is_unshared, lease)

    @classmethod
    def of_peer(cls, peer: Peer, config: Config) -> "Target":
        key, wait = peer.api_key, peer.timeouts.response_header
        auth = {"authorization": f"Bearer {key}", "x-api-key": key} if key else {}
        wait, is_unshared = 60 if wait is None else wait, len(config.api_keys) < 2
        return cls(peer.proxy, auth, peer.timeouts.connect, wait, is_unshared)

    @property
    def is_known(self) -> bool:
        """Whether it is known to write a whole reply, and the end of a stream, at once."""
        return bool(self.receipt or (self.lease and self.lease.server.capabilities))


class Overflowed(Exception):
    """The shared KV pool overflowed before any of the reply was sent."""


class ReplyFailed(Exception):
    """The connection failed, or the reply stopped short."""

    def __init__(self, cause: str, *, reached: bool = True) -> None:
        super().__init__(cause)
        self.reached = reached  # whether the server may have seen the request


class Exchange:
    def __init__(self, outbound: Outbound, target: Target, down: Downstream) -> None:
        self._outbound, self._target, self._down = outbound, target, down
        self._outcome = target.lease.outcome if target.lease else Outcome()
        self._dialect, self._reader = outbound.dialect or CHAT, ReplyReader()
        must_pin = target.lease and target.lease.is_planned
        self._chat = outbound.chat if must_pin or not self._dialect.pins_by_chat else None
        self._translate = self._dialect.from_chat_stream() if self._chat else None
        self._whole: tuple[int, RawHeaders] | None = None  # status and headers
        self._last = b""

    async def run(self) -> None:
        """Raises ReplyFailed or Overflowed. `finish` sends the last bytes, with the slot free."""
        self._outcome.end = "abandoned"
        try:
            async with contextlib.aclosing(await self._send()) as response:
                self._check_node(response)
                await self._relay(response)
            self._outcome.usage = self._reader.usage
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            self._outcome.end = "broken"
            reached = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise ReplyFailed(str(error) or type(error).__name__, reached=reached) from None
        finally:
            self._outcome.reply = self._reader.text()

    async def finish(self) -> None:
        usage = None if self._target.receipt else self._reader.usage  # that node counts it
        is_broken = self._whole is None and self._reader.error is not None
        self._down.note(usage, "model_failed" if is_broken else None)
        if self._whole is None:
            await self._down.end(self._last)
        else:
            await self._down.whole(*self._whole, self._last)

    async def _send(self) -> httpx.Response:
        with anyio.move_on_after((timeout := self._target.header_timeout) or None):
            return await transport.send(self._request())
        raise ReplyFailed(f"no reply began in {timeout:g} s (timeouts.responseHeader)")

    def _check_node(self, response: httpx.Response) -> None:
        receipt = self._target.receipt
        if receipt and response.headers.get(node_auth.HEADER) != receipt:
            fix = "check cluster.secret, advertise and the clocks"
            raise ReplyFailed(f"it did not prove the secret; {fix}")
        if receipt and response.status_code == 503:
            raise ReplyFailed("it is shutting down")

    def _request(self) -> httpx.Request:
        outbound, target = self._outbound, self._target
        body = self._chat or outbound.body
        if isinstance(body, Body):
            content = body.encode(target.lease.fields if target.lease else {})
            options: Options = {"content": content, "headers": {"content-type": "application/json"}}
        else:
            options = body.options()
        own = {**options.pop("headers", {}), **target.auth, **target.headers}
        dropped = _NOT_SENT_UP | ({b"authorization", b"x-api-key"} if target.auth else set())
        dropped |= set() if target.may_keep_streams else {resumable.HEADER}
        headers = [(name, value) for name, value in outbound.headers if name not in dropped]
        headers += [(name.encode(), value.encode()) for name, value in own.items()]
        path = CHAT.paths[0] if self._chat else outbound.path
        query = "?" + quote(outbound.query, safe=_SAFE_IN_QUERY) if outbound.query else ""
        url = target.url + path + query if query else _parsed(target.url + path)
        extra = {"timeout": {"connect": target.connect_timeout or None}}
        return httpx.Request(outbound.method, url, headers=headers, extensions=extra, **options)

    async def _relay(self, response: httpx.Response) -> None:
        lowered = ((name.lower(), value) for name, value in response.headers.raw)
        headers = [pair for pair in lowered if pair[0] not in _NOT_SENT_DOWN]
        headers = [pair for pair in headers if not pair[0].startswith(b"access-control-")]
        length, status = response.headers.get("content-length"), response.status_code
        is_short = length and int(length) < _LONGEST_READ_REPLY and self._outbound.method != "HEAD"
        if (kind := response.headers.get("content-type", "")).startswith(sse.CONTENT_TYPE):
            await self._relay_events(response, [*headers, (b"x-accel-buffering", b"no")])
        elif self._chat or (is_short and (self._target.is_known or self._down.started)):
            await self._read_whole(response, headers)
        else:
            if length:
                headers.append((b"content-length", length.encode()))
            await self._down.begin(status, headers, is_stream=kind == self._dialect.stream_type)
            async for chunk in response.aiter_raw():
                await self._down.write(chunk)
        failed = status >= 500 or self._reader.error is not None
        self._outcome.end = "refused" if 400 <= status < 500 else "broken" if failed else "answered"

    async def _read_whole(self, response: httpx.Response, headers: RawHeaders) -> None:
        data = b"".join([chunk async for chunk in response.aiter_raw()])
        piece = self._reader.read(data) if self._outbound.dialect else None
        self._check_overflow()
        if self._chat and piece and piece.choices:
            data = self._dialect.from_chat(piece)
        self._whole, self._last = (response.status_code, headers), data

    async def _relay_events(self, response: httpx.Response, headers: RawHeaders) -> None:
        splitter = sse.Splitter()
        assert isinstance(response.stream, httpx.AsyncByteStream)
        async for chunk in response.stream:  # `aiter_raw` would add a layer for each token
            events = splitter.feed(chunk)
            if events.startswith(b":") and self._is_only_comments(events):
                await self._down.comment(events, response.status_code, headers)
            elif events := self._read_events(events):
                if not self._down.relaying:
                    self._check_overflow()
                    await self._down.begin(response.status_code, headers, is_stream=True)
                if self._is_at_end():
                    self._last += events
                else:
                    await self._down.write(events)
        self._last += self._read_events(splitter.rest())
        if self._outbound.dialect and not (self._reader.complete or self._reader.error):
            self._outcome.end = "broken"
            raise ReplyFailed("its stream ended without its last event")
        if not self._down.relaying:
            await self._down.begin(response.status_code, headers, is_stream=True)

    def _is_at_end(self) -> bool:
        """A client that hangs up at the last event must find its request over, and not abandon it.

        So that event waits for the body's end, where the server is known to send it at once.
        """
        reader = self._reader
        return self._target.is_known and (reader.complete if self._chat else reader.has_last_event)

    def _is_only_comments(self, events: bytes) -> bool:
        """llama-server sends them while a prompt is evaluated, and also while it is stuck."""
        return self._outbound.dialect is not None and not sse.payloads(events)

    def _read_events(self, events: bytes) -> bytes:
        """What the client gets for these events."""
        had_failed = self._reader.error is not None
        pieces = [self._reader.read(data) for data in sse.payloads(events)]
        if self._translate:
            events = b"".join(self._translate(piece) for piece in pieces if piece)
        if self._reader.error is not None and not had_failed:
            events += self._dialect.after_server_error(self._reader.error)
        return events

    def _check_overflow(self) -> None:
        lease = self._target.lease
        if lease and not lease.is_alone and lease.server.has_overflowed(self._reader.error or ""):
            self._outcome.end = "broken"
            raise Overflowed
