"""Which routes a key may use. One that is not marked here as open to others is for admins."""

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from swapper.cluster.node_auth import NodeToken
from swapper.errors import Refusal, quote
from swapper.service.callers import NOBODY, Caller
from swapper.telemetry.events import Events

# Keys of the scope.
CALLER = "swapper.caller"
TOKEN = "swapper.token"
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
_open_to: dict[Callable[..., Any], tuple[str, ...]] = {}


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope.get(CALLER, NOBODY)
    return caller


def token_of(request: HTTPConnection) -> NodeToken | None:
    """The token of a request that comes from another node."""
    given: NodeToken | None = request.scope.get(TOKEN)
    return given


def open_to(*others: Literal["user", "node"]) -> Callable[[Endpoint], Endpoint]:
    """Open an endpoint to more than admins.

    It must itself keep a user to its own models, requests and conversations.
    """

    def mark(endpoint: Endpoint) -> Endpoint:
        _open_to[endpoint] = others
        return endpoint

    return mark


def check_is_admin(request: HTTPConnection, what: str = "") -> None:
    if not caller_of(request).is_admin:
        method = request.scope.get("method", "A socket to")
        what = what or f"{method} {quote(request.scope['path'])}"
        raise Refusal("not_allowed", f"{what} needs an admin's key, and this is a user's.")


def guarded(route: BaseRoute, events: Events) -> BaseRoute:
    """A copy of the route that refuses those to whom it is not open, and logs admins' changes."""
    assert isinstance(route, Route | WebSocketRoute)
    app = route.app
    others = _open_to.get(route.endpoint, ())

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        if token_of(request) and "node" not in others:
            raise Refusal("not_allowed", "No node may pass a request on to this route.")
        if not (others and (token_of(request) or "user" in others)):
            check_is_admin(request)
            method = scope.get("method", "GET")
            name = caller_of(request).name
            if name and (method not in ("GET", "HEAD") or scope["path"] == "/unload"):
                events.tell(f"{name} asks for {method} {quote(scope['path'])}.")
        await app(scope, receive, send)

    route = copy.copy(route)
    route.app = check
    return route
