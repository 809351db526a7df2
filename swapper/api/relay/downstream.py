"""The reply to one client, and how it can fail at each stage without looking complete."""

from collections.abc import Callable

from starlette.types import Send

from swapper.api.dialects import api_of, sse
from swapper.api.dialects.base import Json
from swapper.api.guards.access import RawHeaders
from swapper.api.guards.refusals import response_for
from swapper.cache.conversations import CutCounts, Usage
from swapper.errors import Refusal
from swapper.runtime import Call

Report = Callable[[], RawHeaders]  # swapper's own headers, as they are when the reply begins
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class Downstream:
    """The client's end of an HTTP request. It alone writes that request's `Result`."""

    def __init__(self, send: Send, call: Call, cookies: RawHeaders, report: Report) -> None:
        self.call = call
        self._send = send
        self._result = call.result
        self._cookies = cookies
        self._report = report
        self._dialect = api_of(call.route)
        self._is_sse = self._dialect.stream_type == sse.CONTENT_TYPE  # only that has comments
        self.started = False  # the status has been sent, if only for keep-alives
        self.relaying = False  # the model's own reply has begun
        self.is_complete = False  # its last event has been sent, so the client may hang up
        self.reply_id = ""  # that its client knows, in the Responses API
        self.ended = False
        self.is_held_back = False  # for now, in the middle of that reply
        self.moved_at: float | None = None  # when that reply last made progress
        self.is_stream = False

    def seconds(self) -> tuple[float, float]:
        """The request's age, and how much of that it has waited."""
        return self.call.age, sum(self.call.waits().values())

    async def keep_alive(self, data: bytes) -> None:
        if not self.started:
            await self._start(200, STREAM_HEADERS, is_stream=True)
        if (self.is_held_back or not self.relaying) and not self.ended:
            await self._body(data)

    async def comment(self, data: bytes, status: int, headers: RawHeaders) -> None:
        """Pass on the server's own keep-alive, which neither begins the reply nor is progress."""
        if not self.started:
            await self._start(status, self._with_report(headers), is_stream=True)
        await self._body(data if self._is_sse else b"")

    async def begin(self, status: int, headers: RawHeaders, *, is_stream: bool) -> None:
        """Begin the model's reply. After keep-alives, swapper's headers go in a comment."""
        self.relaying = True
        self._result.first_byte_at = self.call.clock.now()
        if not self.started:
            await self._start(status, self._with_report(headers), is_stream=is_stream)
        elif not is_stream:
            raise Refusal("model_failed", f"The model answered {status}, and not with a stream.")
        elif self._is_sse:
            await self._body(b"".join(b": %s: %s\n" % pair for pair in self._report()) + b"\n")

    async def write(self, data: bytes) -> None:
        self.moved_at = self.call.clock.now()
        self.is_held_back = False
        await self._body(data)

    def hold_back(self, *, is_moving: bool) -> None:
        """Note that nothing is sent for now. A reply that waits for its turn can't stall."""
        self.moved_at = self.call.clock.now() if is_moving else None
        self.is_held_back = True

    def note_server_error(self, error: Json, message: str, *, is_event: bool) -> None:
        self._result.message = message
        if is_event:  # else the status tells
            status = error.get("code")
            is_refusal = isinstance(status, int) and 400 <= status < 500
            self._result.error = "upstream_4xx" if is_refusal else "upstream_5xx"

    def note(self, usage: Usage | None, error: str | None) -> None:
        self._result.usage = usage or self._result.usage
        self._result.error = error

    def note_cut_stream(self, counts: CutCounts) -> None:
        self._result.cut_counts = counts

    async def end(self, data: bytes = b"") -> None:
        self.ended = True
        await self._body(data, more=False)

    async def whole(self, status: int, headers: RawHeaders, data: bytes) -> None:
        length = (b"content-length", str(len(data)).encode())
        await self.begin(status, [*headers, length], is_stream=False)
        await self.end(data)

    async def fail(self, refusal: Refusal) -> None:
        """Tell the client of a refusal, in a response or in a stream's last event.

        Once a reply that is no event stream has begun, only a broken connection can tell.
        """
        self._result.error = refusal.code
        if not self.started:
            response = response_for(refusal, self.call.route, to_admin=self.call.is_admins)
            await self._start(response.status_code, response.raw_headers, is_stream=False)
            await self.end(bytes(response.body))
        elif self.is_stream and not self.ended:
            told = refusal.as_told(to_admin=self.call.is_admins)
            await self.end(self._dialect.error_event(told.status, told.code, told.message))

    def _with_report(self, headers: RawHeaders) -> RawHeaders:
        """A peer that is a swapper too has named its own model and node, which give way."""
        report = self._report()
        own = {name for name, _ in report if name.startswith(b"x-swapper-")}
        return [pair for pair in headers if pair[0] not in own] + report

    async def _start(self, status: int, headers: RawHeaders, *, is_stream: bool) -> None:
        self.started = True
        self.is_stream = is_stream
        self._result.status = status
        headers = [*headers, *self._cookies]
        if is_stream and not self._is_sse:
            headers = [pair for pair in headers if pair[0] != b"content-type"]
            headers.append((b"content-type", self._dialect.stream_type.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _body(self, data: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
