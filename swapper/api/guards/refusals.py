"""Answering a request that gets no further."""

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.dialects import error_response
from swapper.api.guards.roles import caller_of
from swapper.errors import Refusal, internal_error, quote
from swapper.runtime import Runtime
from swapper.service.names import Names

LONGEST_LOGGED_MESSAGE = 400
CODE_HEADER = "x-swapper-error"  # for other nodes, as not every dialect's errors hold their code


def response_for(refusal: Refusal, path: str, *, to_admin: bool) -> Response:
    """The refusal in the shape of the path's API, with as much of its cause as may be told."""
    response = error_response(path, refusal.as_told(to_admin=to_admin))
    response.headers[CODE_HEADER] = refusal.code
    return response


def refuse(runtime: Runtime, scope: Scope, refusal: Refusal) -> Response:
    """Log the refusal, and make its response."""
    path = scope["path"]
    caller = caller_of(HTTPConnection(scope))
    if refusal.code != "model_not_loaded":  # polls would fill the log
        message = runtime.config.redact(refusal.message)[:LONGEST_LOGGED_MESSAGE]
        runtime.events.publish(
            "refusal",
            route=quote(path),
            key=caller.name or None,
            status=refusal.status,
            code=refusal.code,
            error_message=message,
        )
    return response_for(refusal, path, to_admin=caller.is_admin)


async def handle(
    runtime: Runtime, names: Names, request: HTTPConnection, error: Exception
) -> Response:
    """Answer a request whose route has raised a refusal, or that has no route."""
    refusal = _as_refusal(error, request.scope["path"])
    caller = caller_of(request)
    if refusal.code == "model_not_found" and caller.models is not None:  # it lists them all
        message = f"This key has no such model. {names.choices(caller)}"
        refusal = Refusal(refusal.code, message)
    response = refuse(runtime, request.scope, refusal)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _as_refusal(error: Exception, path: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if not isinstance(error, HTTPException):
        return Refusal("invalid_request", "The client left before it had sent its request.")
    if error.status_code == 404:
        message = f"There is no route {quote(path)}."
        if not path.startswith(("/v1/", "/ollama/")):
            message += " OpenAI clients need a base_url ending in /v1."
        return Refusal("not_found", message)
    if error.status_code == 405:
        return Refusal("method_not_allowed", f"Use {(error.headers or {}).get('Allow')} here.")
    return Refusal("invalid_request", f"The request is unreadable: {error.detail}")


class Faults:
    """An exception that nothing expected gets an error in the usual shape, and is counted."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def watching(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception as error:
            refusal = internal_error(self._runtime.events.fault("answering a request", error))
            if not has_begun:
                await refuse(self._runtime, scope, refusal)(scope, receive, send)
