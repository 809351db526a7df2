"""The limit on a request's headers, of which uvicorn's fast parser has none."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from swapper.api.guards.refusals import refuse
from swapper.config.units import format_size
from swapper.errors import Refusal
from swapper.runtime import Runtime

LINGER = 2  # seconds; a close with unread data would keep the answer from the client


def limited_protocol(runtime: Runtime) -> type[HttpToolsProtocol]:
    class Protocol(HttpToolsProtocol):
        _without_progress = 0  # bytes since the last piece of a body, so trailers count too
        _is_refused = False

        def data_received(self, data: bytes) -> None:
            if self._is_refused:
                return
            self._without_progress += len(data)
            super().data_received(data)
            if self._without_progress > runtime.config.limits.header_size:
                self._refuse()

        def on_headers_complete(self) -> None:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > runtime.config.limits.header_size:
                self._refuse()
            self._without_progress = 0
            if not self._is_refused:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._without_progress = 0
            if not self._is_refused:
                super().on_body(body)

        def on_message_complete(self) -> None:
            self._without_progress = 0
            if not self._is_refused:
                super().on_message_complete()

        def _refuse(self) -> None:
            if self._is_refused:
                return
            self._is_refused = True
            if self.cycle and not self.cycle.response_complete:  # an answer would mix with that
                self.transport.close()
                return
            most = format_size(runtime.config.limits.header_size)
            message = f"The headers are over {most}, which is limits.headerSize."
            path = getattr(self, "url", b"")[:200].partition(b"?")[0].decode("latin-1")
            scope: Any = {"type": "http", "path": path}
            response = refuse(runtime, scope, Refusal("headers_too_large", message))
            lines = [b"%s: %s" % pair for pair in response.raw_headers]
            head = [b"HTTP/1.1 431 Request Header Fields Too Large", b"connection: close", *lines]
            self.transport.write(b"\r\n".join([*head, b"", bytes(response.body)]))
            self.loop.call_later(LINGER, self.transport.close)

    return Protocol
