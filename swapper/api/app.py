"""The Starlette app."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect

from swapper.api.context import Context
from swapper.api.guards.access import Access
from swapper.api.guards.limits import BodyLimits
from swapper.api.guards.refusals import Faults, handle
from swapper.api.routes import ROUTES
from swapper.errors import Refusal


def create_app(context: Context) -> Starlette:
    app = Starlette(
        routes=ROUTES,
        middleware=[
            Middleware(Faults, context.runtime),
            Middleware(Access, context.runtime, context.node.auth if context.node else None),
            Middleware(BodyLimits, context.runtime),
        ],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, ClientDisconnect), handle),
    )
    app.router.redirect_slashes = False  # its redirects would lose a reverse proxy's prefix
    app.state.context = context
    return app
