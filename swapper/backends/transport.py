"""The one way in which swapper sends HTTP requests."""

import ssl
from functools import cache

import httpx

NO_TIMEOUT = httpx.Timeout(None, connect=30)


@cache
def _transport(tls: bool) -> httpx.AsyncHTTPTransport:
    """Loading certificates takes 60 ms and some memory, so only those who need them pay."""
    return httpx.AsyncHTTPTransport(
        verify=ssl.create_default_context() if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        # llama-server promises keep-alive, then closes the connection after every stream.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


async def send(request: httpx.Request) -> httpx.Response:
    """Send with no client around it: no cookie jar, redirects, proxies or added headers."""
    request.extensions.setdefault("timeout", NO_TIMEOUT.as_dict())
    try:
        return await _transport(request.url.scheme == "https").handle_async_request(request)
    except AttributeError as error:  # anyio on uvloop, when a new connection is reset at once
        raise httpx.ConnectError("the connection was reset") from error


async def fetch(request: httpx.Request) -> httpx.Response:
    response = await send(request)
    try:
        await response.aread()
    finally:
        await response.aclose()
    return response
