"""The routes that are relayed to a model."""

import secrets

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api import anthropic, stickiness
from swapper.api.body import read_json
from swapper.api.context import find_model, owner_of, runtime_of
from swapper.api.relay import Relay
from swapper.api.upstream import Outbound
from swapper.runtime.calls import Call
from swapper.runtime.errors import Refusal

PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/completion",
    "/infill",
)


async def infer(request: Request) -> Response:
    runtime, body = runtime_of(request), await read_json(request)
    name = body.get("model")
    if not isinstance(name, str | None):
        raise Refusal("invalid_request", "`model` must be a string.")
    model = await find_model(request, name)

    scope = request.scope
    outbound = Outbound("POST", scope["path"], scope["query_string"], scope["headers"], body)
    call = Call(model.id, outbound.path, owner_of(request))
    if outbound.dialect != "other":
        session = stickiness.session_of(request)
        if session is None and runtime.config.session_cookie:
            session = secrets.token_urlsafe(16)
            cookie = f"{stickiness.SESSION_COOKIE}={session}; Path=/; HttpOnly; SameSite=Lax"
            outbound.reply_headers.append((b"set-cookie", cookie.encode()))
        if outbound.dialect == "messages":
            body = outbound.chat = anthropic.as_chat(body)
        call.conversation = stickiness.read_conversation(request, outbound.dialect, body, session)
    return Relay(runtime, call, outbound)


routes = [Route(path, infer, methods=["POST"]) for path in PATHS]
