"""The one way in which swapper sends HTTP requests."""

import copy
import ssl
from functools import cache

import httpcore
import httpx

from swapper.backends import loopback

NO_TIMEOUT = httpx.Timeout(None, connect=30)


@cache
def _transport(tls: bool) -> httpx.AsyncHTTPTransport:
    """Loading certificates takes 60 ms and some memory, so only those who need them pay."""
    return httpx.AsyncHTTPTransport(
        verify=ssl.create_default_context() if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        # llama-server promises keep-alive, then closes the connection after every stream.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


@cache
def _loopback_transport() -> httpx.AsyncHTTPTransport:
    transport = copy.copy(_transport(False))
    # httpx has no argument for this. Should it rename its pool, its own sockets still work.
    transport._pool = httpcore.AsyncConnectionPool(
        max_connections=None, max_keepalive_connections=0, network_backend=loopback.Loopback()
    )
    return transport


async def send(request: httpx.Request) -> httpx.Response:
    """Send with no client around it: no cookie jar, redirects, proxies or added headers."""
    request.extensions.setdefault("timeout", NO_TIMEOUT.as_dict())
    tls = request.url.scheme == "https"
    is_local = not tls and request.url.host in loopback.HOSTS
    try:
        return await (_loopback_transport() if is_local else _transport(tls)).handle_async_request(
            request
        )
    except AttributeError as error:  # anyio on uvloop, when a new connection is reset at once
        raise httpx.ConnectError("the connection was reset") from error


async def fetch(request: httpx.Request) -> httpx.Response:
    response = await send(request)
    try:
        await response.aread()
    finally:
        await response.aclose()
    return response
