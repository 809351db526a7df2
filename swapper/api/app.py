"""The Starlette app."""

from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect

from swapper.api.context import Context
from swapper.api.guards.access import Access
from swapper.api.guards.access_log import AccessLog
from swapper.api.guards.limits import BodyLimits
from swapper.api.guards.prefixes import Prefixes
from swapper.api.guards.refusals import Faults, handle
from swapper.api.guards.roles import guarded
from swapper.api.guards.tickets import Tickets
from swapper.api.routes import ROUTES
from swapper.errors import Refusal


def create_app(context: Context, ollama_port: int | None = None) -> Starlette:
    """The app, in which a request passes the guards from the first to the last, then its route."""
    runtime = context.runtime
    guards = [
        Middleware(AccessLog, runtime),
        Middleware(Prefixes, ollama_port),
        Middleware(Faults, runtime),
        Middleware(Access, runtime, context.node.auth if context.node else None),
        Middleware(Tickets),
        Middleware(BodyLimits, runtime),
    ]
    refused = (Refusal, HTTPException, ClientDisconnect)
    handlers = dict.fromkeys(refused, partial(handle, runtime, context.names))
    routes = [guarded(route, runtime.events) for route in ROUTES]
    app = Starlette(routes=routes, middleware=guards, exception_handlers=handlers)
    app.router.redirect_slashes = False  # its redirects would lose a reverse proxy's prefix
    app.state.context = context
    return app
