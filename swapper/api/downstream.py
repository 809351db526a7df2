"""The reply to one client, and how it can fail at each stage without looking complete."""

import time
from collections.abc import Iterable

from starlette.types import Send

from swapper.api.dialects import error_event, error_response
from swapper.runtime.calls import Call
from swapper.runtime.errors import Refusal

Headers = Iterable[tuple[bytes, bytes]]


class Downstream:
    def __init__(self, send: Send, call: Call, path: str) -> None:
        self._send, self._call, self._path = send, call, path
        self.started = False
        self.is_stream = False
        self.ended = False
        self.moved_at: float | None = None  # when the model's reply last made progress

    async def start(self, status: int, headers: Headers, *, is_stream: bool = False) -> None:
        self.started, self.is_stream, self._call.status = True, is_stream, status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self.moved_at = time.monotonic()

    async def end(self, data: bytes = b"") -> None:
        self.ended = True
        await self._send({"type": "http.response.body", "body": data})

    async def fail(self, refusal: Refusal) -> None:
        """Once a reply that is no event stream has begun, only a broken connection can tell."""
        self._call.error = refusal.code
        if not self.started:
            response = error_response(self._path, refusal)
            await self.start(response.status_code, response.raw_headers)
            await self.end(bytes(response.body))
        elif self.is_stream and not self.ended:
            await self.end(error_event(self._path, refusal.status, refusal.code, refusal.message))
