"""Passing one request to a server, and its reply back as the bytes come."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

import anyio
import httpx
import msgspec
from anyio.to_thread import run_sync

from swapper.api.dialects import CHAT, sse
from swapper.api.dialects.base import Asked
from swapper.api.dialects.body import Body
from swapper.api.dialects.replies import summary
from swapper.api.guards.access import RawHeaders
from swapper.api.guards.refusals import CODE_HEADER
from swapper.api.relay import pieces, prompt_progress, resumable
from swapper.api.relay.adapting import adapted, needs_chat
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.outbound import Outbound, Target
from swapper.api.relay.payloads import Options, RawBody
from swapper.api.relay.reply import Reply
from swapper.cache.conversations import Outcome
from swapper.cluster import node_auth
from swapper.errors import Refusal

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer upgrade "
    b"transfer-encoding content-length x-swapper-cluster".split()
)
_NOT_SENT_UP = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding", b"content-type"}
_NOT_SENT_DOWN = _HOP_BY_HOP | {b"server", b"date", CODE_HEADER.encode()}
_UNBUFFERED = (b"x-accel-buffering", b"no")  # or nginx would hold a stream back
_SAFE_IN_QUERY = "%&=+/:;,?@!$'()*[]"
_LONGEST_HEADER = 8000  # that llama-server takes
_LONGEST_READ_REPLY = 8 << 20
WORTH_ANOTHER_NODE = frozenset(
    {
        "shutting_down",
        "paused",
        "node_failed",
        "model_not_found",
        "tag_not_found",
        "model_failed",
        "model_never_fits",
    }
)
_parsed = lru_cache(maxsize=64)(httpx.URL)


class _Head(NamedTuple):
    status: int
    headers: RawHeaders


class Overflowed(Exception):
    """The shared KV pool overflowed before any of the reply was sent."""


class ReplyFailed(Exception):
    """The connection failed, or the reply stopped short."""

    def __init__(self, cause: str, *, reached: bool = True) -> None:
        super().__init__(cause)
        self.reached = reached  # whether the server may have seen the request


def _headers_down(response: httpx.Response) -> RawHeaders:
    """The server's headers that the client may see."""
    lowered = ((name.lower(), value) for name, value in response.headers.raw)
    return [
        (name, value)
        for name, value in lowered
        if name not in _NOT_SENT_DOWN and not name.startswith(b"access-control-")
    ]


class Exchange:
    """One request to one server, with its reply."""

    def __init__(
        self, outbound: Outbound, target: Target, down: Downstream, begun: Reply | None = None
    ) -> None:
        """With `begun`, it goes on with a reply that an overflow has cut."""
        self._outbound = outbound
        self._target = target
        self._down = down
        self._begun = begun
        self._outcome = target.lease.outcome if target.lease else Outcome()
        self._dialect = outbound.dialect or CHAT
        self.reply = begun or Reply(outbound, target, self._dialect, down.call)
        self._reader = self.reply.reader
        self._whole: _Head | None = None  # of a reply that was read whole, and is yet to be sent
        self._hides_progress = False
        self._sent_at = 0.0
        self._first_token_at: float | None = None
        self._last = b""  # what `finish` sends

    async def run(self) -> None:
        """Send the request, and pass on all but the reply's end. Raises ReplyFailed, Overflowed."""
        try:
            request = await self._request()
            self._outcome.end = "abandoned"
            self._sent_at = self._down.call.clock.now()
            async with contextlib.aclosing(await self._send(request)) as response:
                await self._check_node(response)
                await self._relay(response)
            self._outcome.usage = self._reader.usage
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            self._outcome.end = "broken"
            reached = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise ReplyFailed(str(error) or type(error).__name__, reached=reached) from None
        finally:
            self._outcome.reply = self._reader.text()
            self._note_cut_stream()

    async def finish(self) -> None:
        """Send the reply's end. The slot is free by now, so the client's next turn can have it."""
        self._note_usage()
        error = self._reader.error
        if error:
            said = self._target.redact(summary(error))
            is_event = self._whole is None or self._down.started
            self._down.note_server_error(error, said, is_event=is_event)
        if self._whole is None:
            await self._down.end(self._last)
        elif self._down.started and error:  # after keep-alives
            await self._down.end(self.reply.error_event(error))
        else:
            await self._down.whole(self._whole.status, self._whole.headers, self._last)

    def _note_usage(self) -> None:
        if not self._target.receipt:  # that node counts it
            self._down.note(self.reply.usage, None)

    def _note_cut_stream(self) -> None:
        """A server gives its counts last, so a reply that was stopped would count for nothing."""
        has_begun = self._first_token_at is not None or self._reader.progress is not None
        if has_begun and self._outcome.end != "answered" and not self._target.receipt:
            self._down.note_cut_stream(self._reader.counts_so_far())

    async def _send(self, request: httpx.Request) -> httpx.Response:
        timeout = self._target.header_timeout
        with anyio.move_on_after(timeout or None):
            return await self._target.machine.send(request)
        raise ReplyFailed(f"no reply began in {timeout:g} s (timeouts.responseHeader)")

    async def _check_node(self, response: httpx.Response) -> None:
        """Check another node's proof, and raise its refusal if a third node might do better."""
        receipt = self._target.receipt
        if not receipt:
            return
        if response.headers.get(node_auth.HEADER) != receipt:
            fix = "check cluster.secret, advertise and the clocks"
            raise ReplyFailed(f"it did not prove the secret; {fix}")
        code = response.headers.get(CODE_HEADER)
        if code in WORTH_ANOTHER_NODE:
            error = msgspec.json.decode(await response.aread())["error"]
            message = error if isinstance(error, str) else error["message"]
            wait = response.headers.get("retry-after")
            raise Refusal(code, message, retry_after=float(wait) if wait else None)

    async def _request(self) -> httpx.Request:
        """The request as this server needs it: translated, adapted, and with the server's key."""
        outbound = self._outbound
        target = self._target
        lease = target.lease
        body = outbound.body
        path = outbound.path
        is_translated = self.reply.is_translated or await needs_chat(outbound, lease)
        if is_translated and outbound.chat and isinstance(body, Body):
            self.reply.translate_from_chat(Asked(body, self._down.seconds))
            body = outbound.chat
            path = outbound.chat_path
        if target.is_llama and path == pieces.COHERES_PATH:
            path = "/v1/rerank"
        if isinstance(body, Body):
            content = await self._content(body, path)
            options: Options = {"content": content, "headers": {"content-type": "application/json"}}
        else:
            options = body.options()
        headers = self._headers_up(options.pop("headers", {}))
        extensions = {"timeout": {"connect": target.connect_timeout or None}}
        request = httpx.Request(
            outbound.method, self._url(path), headers=headers, extensions=extensions, **options
        )
        if target.sign:
            chunks = body.read() if isinstance(body, RawBody) else request.stream
            assert isinstance(chunks, Iterable)
            token = await run_sync(target.sign, request.method, request.url.query, chunks)
            request.headers[node_auth.HEADER] = token
        return request

    async def _content(self, body: Body, path: str) -> bytes:
        target = self._target
        if not target.lease:
            return body.encode({})
        more = {}
        if target.may_report_progress and prompt_progress.can_be_hidden(body, path):
            self._hides_progress = True
            more = prompt_progress.FIELDS
        return await adapted(body, path, target.lease, self._begun, more)

    def _url(self, path: str) -> httpx.URL:
        query = self._outbound.query
        if query:
            return httpx.URL(f"{self._target.url}{path}?{quote(query, safe=_SAFE_IN_QUERY)}")
        return _parsed(self._target.url + path)

    def _headers_up(self, of_body: dict[str, str]) -> RawHeaders:
        """The client's headers that the server may see, with the body's and the server's key."""
        target = self._target
        dropped = _NOT_SENT_UP
        if target.auth:
            dropped |= {b"authorization", b"x-api-key"}
        if not target.may_keep_streams:
            dropped |= {resumable.HEADER}
        headers = [(name, value) for name, value in self._outbound.headers if name not in dropped]
        if target.is_llama:  # which would refuse, say, a browser's cookies
            headers = [pair for pair in headers if sum(map(len, pair)) < _LONGEST_HEADER]
        own = of_body | target.auth
        return headers + [(name.encode(), value.encode()) for name, value in own.items()]

    async def _relay(self, response: httpx.Response) -> None:
        """Pass the reply on: event by event, after reading it whole, or as its bytes come."""
        headers = _headers_down(response)
        status = response.status_code
        length = response.headers.get("content-length")
        kind = response.headers.get("content-type", "")
        is_short = length and int(length) < _LONGEST_READ_REPLY and self._outbound.method != "HEAD"
        is_read_whole = self._target.is_known or self._down.started or response.is_error
        if kind.startswith(sse.CONTENT_TYPE):
            headers = [header for header in headers if header[0] != _UNBUFFERED[0]]
            await self._relay_events(response, [*headers, _UNBUFFERED])
        elif self.reply.is_translated or (is_short and is_read_whole):
            await self._read_whole(response, headers)
        elif self._may_show_paths(response) or self._outbound.embeds_or_ranks:
            self._down.hold_back(is_moving=True)  # so that it can be seen to stall
            await self._read_whole(response, headers)
        else:
            if length:
                headers.append((b"content-length", length.encode()))
            await self._down.begin(status, headers, is_stream=kind == self._dialect.stream_type)
            async for chunk in response.aiter_raw():
                await self._down.write(chunk)
        if 400 <= status < 500:
            self._outcome.end = "refused"
        elif status >= 500 or self._reader.error is not None:
            self._outcome.end = "broken"
        else:
            self._outcome.end = "answered"

    def _may_show_paths(self, response: httpx.Response) -> bool:
        """Whether it is a user's reply that names the model, and so must be read to its end."""
        is_json = response.headers.get("content-type", "").startswith("application/json")
        return is_json and not self._down.call.is_admins and self._outbound.method != "HEAD"

    async def _read_whole(self, response: httpx.Response, headers: RawHeaders) -> None:
        data = b"".join([chunk async for chunk in response.aiter_raw()])
        if self._outbound.embeds_or_ranks and self._reader.usage is None:
            self.reply.count(pieces.tokens_in(data))
        data = self.reply.whole(data, is_read=bool(self._outbound.dialect or response.is_error))
        self._check_overflow()
        self._check_generates()
        self._whole = _Head(response.status_code, headers)
        self._last = data

    async def _relay_events(self, response: httpx.Response, headers: RawHeaders) -> None:
        splitter = sse.Splitter()
        reply = self.reply
        down = self._down
        assert isinstance(response.stream, httpx.AsyncByteStream)
        async for chunk in response.stream:  # `aiter_raw` would add a layer for each token
            events = splitter.feed(chunk)
            if self._hides_progress:
                events = prompt_progress.take_out(events, self._reader)
            if events.startswith(b":") and self._is_only_comments(events):
                await down.comment(events, response.status_code, headers)
            elif events:
                reply.read(events)
                if self._first_token_at is None and self._reader.text():
                    self._first_token_at = down.call.clock.now()
                self._check_overflow()
                if self._reader.has_tool_call and self._must_hold_back():
                    down.hold_back(is_moving=True)
                elif events := reply.take(down.reply_id):
                    down.reply_id = down.reply_id or reply.id
                    if not down.relaying:
                        await down.begin(response.status_code, headers, is_stream=True)
                    await self._pass_on(events)
        reply.read(splitter.rest())
        self._time_stream()
        self._last += reply.take(down.reply_id)
        if self._outbound.dialect and not (self._reader.complete or self._reader.error):
            self._outcome.end = "broken"
            raise ReplyFailed("its stream ended without its last event")
        if not down.relaying:
            await down.begin(response.status_code, headers, is_stream=True)

    def _time_stream(self) -> None:
        """Give a stream the times that its server has left out, as in the Messages API."""
        usage = self._reader.usage
        first = self._first_token_at
        if usage and usage.prompt_seconds is None and first is not None and not self._begun:
            self._reader.usage = replace(
                usage,
                prompt_seconds=first - self._sent_at,
                reply_seconds=self._down.call.clock.now() - first,
            )

    async def _pass_on(self, events: bytes) -> None:
        """Send events to the client.

        A client that hangs up at the last event must find its request over, and not abandon it.
        So that event waits for the body's end, where the server is known to send it at once.
        """
        reader = self._reader
        if not (reader.complete if self.reply.is_translated else reader.has_last_event):
            await self._down.write(events)
        elif self._target.is_known:
            self._last += events
        else:
            self._outcome.end = "answered"
            self._down.is_complete = True
            self._note_usage()
            await self._down.write(events)

    def _is_only_comments(self, events: bytes) -> bool:
        """Whether the events are comments, which are no progress.

        llama-server sends them while a prompt is evaluated, and also while it is stuck.
        """
        return self._outbound.dialect is not None and not sse.payloads(events)

    def _can_continue(self) -> bool:
        """Whether the reply could go on in a second request, if an overflow cut it."""
        lease = self._target.lease
        return bool(lease and lease.can_continue and not self.reply.has_sent_tool_call)

    def _must_hold_back(self) -> bool:
        """Whether a tool call must wait, as an overflow could still cut it."""
        lease = self._target.lease
        is_over = self._reader.complete or self._reader.error
        return bool(lease and self._can_continue() and not (is_over or lease.may_send_tool_call()))

    def _check_generates(self) -> None:
        """Raise Refusal in place of the server's 500, if the model only embeds or ranks."""
        lease = self._target.lease
        error = self._reader.error
        texts = lease.server.texts if lease else None
        if lease and texts and error and texts.cannot_generate(str(error["message"])):
            self._outcome.end = "refused"
            kind = "a reranker" if texts.only_ranks else "an embedding model"
            cause = f'"{lease.model.id}" is {kind}, and does not support chat or completion'
            raise Refusal("invalid_request", f"{cause}. Choose another model.")

    def _check_overflow(self) -> None:
        lease = self._target.lease
        error = self._reader.error
        if not (error and lease) or lease.runs_alone:
            return
        has_overflowed = lease.server.has_overflowed(str(error["message"]))
        if has_overflowed and (not self._down.relaying or self._can_continue()):
            self._outcome.end = "broken"
            raise Overflowed
