"""An event for each HTTP request, of which the access log is made."""

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.guards.local import is_loopback
from swapper.runtime import Runtime

# Monitors and the dashboard ask for these all the time.
_POLLED = ("/health", "/wol-health", "/metrics", "/api/updates", "/api/logs/")
CLIENT_LEFT = 499  # nginx's status for a request that got no reply
LONGEST_VALUE = 200


def _client_of(request: HTTPConnection) -> str:
    """Anyone can claim to pass a request on, so only a proxy on this machine is believed."""
    if request.client is None:
        return "-"
    if not is_loopback(request.client.host):
        return request.client.host
    headers = request.headers
    passed_on_for = headers.get("x-forwarded-for") or headers.get("x-real-ip")
    return (passed_on_for or request.client.host).rpartition(",")[2].strip()


class AccessLog:
    """The middleware that publishes each request's end, without the query, which may hold text."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]  # before a prefix is taken off
        if scope["type"] != "http" or path.startswith(_POLLED):
            await self._app(scope, receive, send)
            return
        began = self._runtime.clock.now()
        status = CLIENT_LEFT
        size = 0

        async def counting(message: Message) -> None:
            nonlocal status, size
            status = message.get("status", status)
            size += len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, counting)
        finally:
            request = HTTPConnection(scope)
            self._runtime.events.publish(
                "http",
                client=self._shortened(_client_of(request)),
                method=scope["method"],
                path=self._shortened(path),
                protocol=f"HTTP/{scope['http_version']}",
                status=status,
                bytes=size,
                agent=self._shortened(request.headers.get("user-agent", "")),
                seconds=self._runtime.clock.now() - began,
            )

    def _shortened(self, text: str) -> str:
        """A secret is taken out first, as it could not be found once it is cut."""
        return self._runtime.config.redact(text)[:LONGEST_VALUE]
