"""The one way in which swapper sends HTTP requests.

Each has a connection of its own, as llama-server promises keep-alive and then closes after every
stream. httpx's pool is left out: it never closes one whose request is cancelled as it connects.
"""

import contextlib
import ssl
from collections.abc import AsyncIterator, Iterator
from functools import cache

import anyio
import httpcore
import httpx

from swapper.system import descriptors, local_http

NO_TIMEOUT = httpx.Timeout(None, connect=30)
_LOOPBACK = local_http.Loopback()
# Loading certificates takes 60 ms and some memory, so only those who need them pay.
_tls_context = cache(ssl.create_default_context)


@contextlib.contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore.TimeoutException, httpcore.NetworkError, httpcore.ProtocolError) as error:
        raise getattr(httpx, type(error).__name__)(str(error)) from error
    except AttributeError as error:
        # uvloop has no socket for a connection that was reset as it opened, and anyio asks it.
        if error.obj is not None or error.name != "getpeername":
            raise
        raise httpx.ConnectError("the connection was reset") from error


class _Body(httpx.AsyncByteStream):
    def __init__(self, answer: httpcore.Response, connection: httpcore.AsyncHTTPConnection) -> None:
        self._answer = answer
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._answer.stream:  # type: ignore[union-attr]
                yield chunk

    async def aclose(self) -> None:
        await _close(self._connection)


async def _close(connection: httpcore.AsyncHTTPConnection) -> None:
    with anyio.CancelScope(shield=True):
        await connection.aclose()


class _Transport(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        is_tls = request.url.scheme == "https"
        if not is_tls and url.scheme != "http":
            raise httpx.UnsupportedProtocol("the address must start with http:// or https://")
        to = httpcore.URL(scheme=url.scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        sent = httpcore.Request(
            request.method,
            to,
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        connection = httpcore.AsyncHTTPConnection(
            sent.url.origin,
            ssl_context=_tls_context() if is_tls else None,
            network_backend=_LOOPBACK if url.host in local_http.HOSTS and not is_tls else None,
        )
        try:
            with _as_httpx_errors():
                answer = await connection.handle_async_request(sent)
        except BaseException:
            await _close(connection)
            raise
        body = _Body(answer, connection)
        return httpx.Response(
            answer.status, headers=answer.headers, stream=body, extensions=answer.extensions
        )


_transport = _Transport()


async def send(request: httpx.Request) -> httpx.Response:
    """Send with no client around it: no cookie jar, redirects, proxies or added headers."""
    request.extensions.setdefault("timeout", NO_TIMEOUT.as_dict())
    while True:
        try:
            return await _transport.handle_async_request(request)
        except httpx.ConnectError as error:
            if not descriptors.ran_out(error):
                raise
        await anyio.sleep(descriptors.PAUSE)  # no fault of the server's, and others will finish
