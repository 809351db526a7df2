"""The one way in which swapper sends HTTP requests."""

import ssl
from functools import cache
from typing import Any

import anyio
import httpcore
import httpx

from swapper.backends import descriptors, loopback

NO_TIMEOUT = httpx.Timeout(None, connect=30)
# llama-server promises keep-alive, then closes the connection after every stream.
_LIMITS: dict[str, Any] = {"max_connections": None, "max_keepalive_connections": 0}


@cache
def _transport(tls: bool, on_loopback: bool) -> httpx.AsyncHTTPTransport:
    """Loading certificates takes 60 ms and some memory, so only those who need them pay."""
    transport = httpx.AsyncHTTPTransport(
        verify=ssl.create_default_context() if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        limits=httpx.Limits(**_LIMITS),
    )
    if on_loopback and not tls:
        # httpx has no argument for this. Should it rename its pool, its own sockets still work.
        transport._pool = httpcore.AsyncConnectionPool(
            network_backend=loopback.Loopback(), **_LIMITS
        )
    return transport


async def send(request: httpx.Request) -> httpx.Response:
    """Send with no client around it: no cookie jar, redirects, proxies or added headers."""
    request.extensions.setdefault("timeout", NO_TIMEOUT.as_dict())
    transport = _transport(request.url.scheme == "https", request.url.host in loopback.HOSTS)
    while True:
        try:
            return await transport.handle_async_request(request)
        except AttributeError as error:  # anyio on uvloop, when a new connection is reset at once
            raise httpx.ConnectError("the connection was reset") from error
        except httpx.ConnectError as error:
            if not descriptors.ran_out(error):
                raise
        await anyio.sleep(descriptors.PAUSE)  # no fault of the server's, and others will finish


async def fetch(request: httpx.Request) -> httpx.Response:
    response = await send(request)
    try:
        await response.aread()
    finally:
        await response.aclose()
    return response
