"""The Starlette app."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from swapper.api import admin, compat, inference, listing, logs, passthrough
from swapper.api.access import Access
from swapper.api.context import Context
from swapper.api.dialects import error_response
from swapper.runtime.errors import Refusal, quote


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, Refusal):
        return error_response(path, error)
    if isinstance(error, HTTPException) and error.status_code == 404:
        hint = "" if path.startswith("/v1/") else " OpenAI clients need a base_url ending in /v1."
        message = f"There is no route {quote(path)}.{hint}"
        return error_response(path, Refusal("not_found", message))
    if isinstance(error, HTTPException) and error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "another method")
        response = error_response(path, Refusal("method_not_allowed", f"Use {allowed} here."))
        response.headers.update(error.headers or {})
        return response
    cause = error.detail if isinstance(error, HTTPException) else "the client left"
    return error_response(path, Refusal("invalid_request", f"Unreadable request: {cause}."))


def create_app(context: Context) -> Starlette:
    parts = (inference, listing, admin, compat, logs, passthrough)
    app = Starlette(
        routes=[route for part in parts for route in part.routes],
        middleware=[Middleware(Access, config=lambda: context.runtime.config)],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse),
    )
    app.router.redirect_slashes = False  # its redirects would lose a reverse proxy's prefix
    app.state.context = context
    return app
